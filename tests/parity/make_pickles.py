"""Remakes the files that PyTorch itself wrote: `python -m tests.parity.make_pickles`."""

from pathlib import Path

HERE = Path(__file__).parent


def main():
    import torch
    from safetensors.torch import load_file

    torch.save(load_file(HERE.parent / "golden/eagle3-safeailab/drafter/model.safetensors"), HERE / "eagle3.bin")
    grid = torch.arange(12.0).reshape(3, 4)
    state = torch.nn.Module().state_dict()  # an OrderedDict with metadata, as real checkpoints are
    state |= {"view": grid.T[1:, 1:], "half": grid.half(), "brain": torch.nn.Parameter(grid.bfloat16())}
    torch.save(state, HERE / "views.bin")


if __name__ == "__main__":
    main()
