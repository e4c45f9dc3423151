// What XLA calls. This file is built once for each instruction set.
//
// Python has checked the shapes. Indices are data, so they are clamped here, as XLA's own would be.
#include <sys/mman.h>

#include "amx.h"
#include "attention.h"
#include "matmul.h"
#include "quantized.h"
#include "threefry.h"
#include "vocabulary.h"

namespace ffi = xla::ffi;
using Any = ffi::AnyBuffer;
using F32 = ffi::Buffer<ffi::F32>;
using S32 = ffi::Buffer<ffi::S32>;
using U32 = ffi::Buffer<ffi::U32>;
using Result = ffi::ResultBuffer<ffi::F32>;

static int64_t clamped(S32 index, int64_t most) { return std::clamp<int64_t>(*index.typed_data(), 0, most); }

static int64_t start_of(S32 layer, int64_t all, int64_t each) { return clamped(layer, all / each - 1) * each; }

// Calls `function` with the buffer's numbers, which are float32 or bfloat16.
template <class Function>
static ffi::Error typed(Any buffer, Function function) {
  if (buffer.element_type() == ffi::F32)
    function(static_cast<const float*>(buffer.untyped_data()));
  else if (buffer.element_type() == ffi::BF16)
    function(static_cast<const bfloat16*>(buffer.untyped_data()));
  else
    return ffi::Error::InvalidArgument("the native kernels take float32 or bfloat16");
  return ffi::Error::Success();
}

// The live tokens. The results of the others are zero.
static Product live(F32 x, S32 count, Result y) {
  Product p{x.typed_data(), y->typed_data(), clamped(count, x.dimensions()[0]), y->dimensions()[1], x.dimensions()[1]};
  std::fill(p.y + p.tokens * p.outputs, p.y + y->element_count(), 0.0f);
  return p;
}

static ffi::Error matmul(ffi::ThreadPool pool, F32 x, Any weights, S32 layer, S32 count, Result y) {
  Product p = live(x, count, y);
  int64_t offset = start_of(layer, weights.element_count(), p.outputs * p.inputs);
  return typed(weights, [&](auto* w) {
    if (!p.tokens) return;
#if defined(__AMX_BF16__)
    if constexpr (std::is_same_v<decltype(w), const bfloat16*>)
      if (amx::takes(p)) return amx::multiply({pool, p.size()}, p, w + offset);
#endif
    dense::multiply({pool, p.size()}, p, w + offset);
  });
}

// The zeros and the form are optional: without them, the weights are integers in groups of 32.
static ffi::Error quantized_matmul(ffi::ThreadPool pool, F32 x, Any values, Any scales, S32 layer, S32 count,
                                   ffi::RemainingArgs zeros, Result y, ffi::Dictionary form) {
  using namespace quantized;
  auto setting = [&](const char* name, int64_t usual) {
    return form.contains(name) ? *form.get<int64_t>(name) : usual;
  };
  Product p = live(x, count, y);
  int64_t group = setting("group", 32), panels = parts(p.outputs, PANEL), all = scales.element_count();
  int64_t bits = 8 * values.size_bytes() / (all * group), scale_bytes = scales.size_bytes() / all;
  // clang-format off
  Matrix stack{static_cast<const uint32_t*>(values.untyped_data()), static_cast<const char*>(scales.untyped_data()),
               zeros.empty() ? nullptr : static_cast<const int8_t*>(zeros.get<Any>(0)->untyped_data()),
               bits, scale_bytes, group, parts(p.inputs, group)};
  // clang-format on
  auto* integers = bits == 8 ? multiply<INT8> : multiply<INT4>;
  auto* chosen = !setting("floating", 0) ? integers : bits == 8 ? multiply<FP8> : multiply<FP4>;
  if (p.tokens) chosen({pool, p.size()}, p, stack.from(start_of(layer, all / (stack.groups * PANEL), panels)));
  return ffi::Error::Success();
}

// XLA would choose the order of this sum by the number of tokens.
static ffi::Error normalise(F32 x, Any weights, S32 layer, S32 count, Result y, float eps, float offset, bool centre) {
  Product p = live(x, count, y);
  auto mean = [&](auto term) {
    Floats total = {};
    int64_t i = 0;
    for (; i + LANES <= p.inputs; i += LANES)
      for (int k = 0; k < LANES; k++) total[k] += term(i + k);
    for (; i < p.inputs; i++) total[i % LANES] += term(i);
    return sum(total) / p.inputs;
  };
  return typed(weights, [&](auto* w) {
    w += start_of(layer, weights.element_count(), p.inputs);
    for (int64_t t = 0; t < p.tokens; t++) {
      const float* own = p.x + t * p.inputs;
      float middle = centre ? mean([&](int64_t i) { return own[i]; }) : 0;
      float factor = 1 / std::sqrt(mean([&](int64_t i) { return (own[i] - middle) * (own[i] - middle); }) + eps);
      for (int64_t i = 0; i < p.inputs; i++)
        p.y[t * p.inputs + i] = (own[i] - middle) * (factor * (to_float(w[i]) + offset));
    }
  });
}

static ffi::Error tree_attention(ffi::ThreadPool pool, F32 queries, ffi::Buffer<ffi::PRED> mask, Any block_keys,
                                 Any block_values, Any keys, Any values, S32 first, S32 end, S32 offsets, S32 table,
                                 S32 first_page, Result output, Result log_sum, float scale) {
  auto cache = keys.dimensions(), seen = mask.dimensions(), asked = queries.dimensions();
  int64_t rows = end.element_count(), longest = rows ? *std::max_element(end.typed_data(), end.typed_data() + rows) : 0;
  int64_t multiplications = 2 * queries.element_count() * (longest + seen[2]);
  return typed(keys, [&](auto* cached) {
    auto of = [](Any buffer) { return static_cast<decltype(cached)>(buffer.untyped_data()); };
    // clang-format off
    attention::Problem<std::decay_t<decltype(*cached)>> problem{
        queries.typed_data(), of(block_keys), of(block_values), mask.typed_data(), cached, of(values),
        first.typed_data(), end.typed_data(), offsets.typed_data(), table.typed_data(),
        output->typed_data(), log_sum->typed_data(), asked[0], rows, seen[0], seen[1], seen[2], asked[1], cache[1],
        cache[0], cache[2], cache[3], table.dimensions()[1], *first_page.typed_data(), scale};
    // clang-format on
    attention::attend({pool, multiplications}, problem);
  });
}

// The result is the pool itself. XLA's own scatter may widen all of a bfloat16 one.
static ffi::Error write_lines(Any, S32 lines, Any vectors, ffi::Result<Any> pool) {
  size_t count = lines.element_count(), size = count ? vectors.size_bytes() / count : 0;
  for (size_t i = 0; i < count; i++)
    if (int64_t line = lines.typed_data()[i]; line >= 0 && (line + 1) * size <= pool->size_bytes())
      std::memcpy(static_cast<char*>(pool->untyped_data()) + line * size,
                  static_cast<char*>(vectors.untyped_data()) + i * size, size);
  return ffi::Error::Success();
}

// There is a run of counters for each key, or one that all keys share.
static ffi::Error encrypt_counters(U32 keys, U32 counters, ffi::Result<U32> first, ffi::Result<U32> second) {
  int64_t run = counters.dimensions().back();
  int64_t stride = counters.element_count() == first->element_count() ? run : 0;
  for (size_t i = 0; i < keys.element_count() / 2; i++)
    threefry::encrypt(keys.typed_data() + 2 * i, counters.typed_data() + i * stride, run, first->typed_data() + i * run,
                      second->typed_data() + i * run);
  return ffi::Error::Success();
}

// The results of the places that are not live are zero.
static ffi::Error likeliest(ffi::ThreadPool pool, F32 logits, S32 count, Result best, ffi::Result<S32> ids,
                            Result totals) {
  int64_t places = clamped(count, logits.dimensions()[0]), vocab = logits.dimensions()[1], k = best->dimensions()[1];
  std::fill_n(best->typed_data(), best->element_count(), 0.0f);
  std::fill_n(ids->typed_data(), ids->element_count(), 0);
  std::fill_n(totals->typed_data(), totals->element_count(), 0.0f);
  parallel({pool, places * vocab}, places, [&](int64_t place) {
    const float* row = logits.typed_data() + place * vocab;
    vocabulary::Ranking ranking{best->typed_data() + place * k, ids->typed_data() + place * k, k};
    vocabulary::rank(row, vocab, ranking);
    totals->typed_data()[place] = vocabulary::log_total(row, vocab, ranking.logits[0]);
  });
  return ffi::Error::Success();
}

// Writes nothing, so the system backs only the pages that come to be used. Huge pages would undo that.
static ffi::Error reserve(ffi::RemainingRets results) {
#if defined(MADV_NOHUGEPAGE)
  for (size_t i = 0; i < results.size(); i++) {
    Any buffer = *results.get<Any>(i).value();
    uintptr_t begin = reinterpret_cast<uintptr_t>(buffer.untyped_data()), huge = 2 << 20,
              first = parts(begin, huge) * huge;
    if (buffer.size_bytes() > huge)
      madvise(reinterpret_cast<void*>(first), begin + buffer.size_bytes() - first, MADV_NOHUGEPAGE);
  }
#endif
  return ffi::Error::Success();
}

struct HostBuffer {
  int32_t* numbers;
  int64_t rank;
  const int64_t* shape;
};
using Host = bool (*)(const char* name, const HostBuffer* buffers, int64_t count);
static std::atomic<Host> host{nullptr};

// Lets the Python function of this name fill the result, on this thread. See `host.py`.
static ffi::Error call_host(ffi::RemainingArgs arguments, ffi::Result<S32> result, std::string_view name) {
  auto described = [](S32 buffer) {
    return HostBuffer{buffer.typed_data(), int64_t(buffer.dimensions().size()), buffer.dimensions().begin()};
  };
  std::vector<HostBuffer> buffers{described(*result)};
  for (size_t i = 0; i < arguments.size(); i++) {
    auto argument = arguments.get<S32>(i);
    if (!argument.has_value()) return argument.error();
    buffers.push_back(described(*argument));
  }
  std::fill_n(result->typed_data(), result->element_count(), 0);
  std::string function(name);
  Host run = host;
  if (run && run(function.c_str(), buffers.data(), buffers.size())) return ffi::Error::Success();
  return ffi::Error::Internal(function + " failed on the host");
}

// clang-format off
#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(jspec_matmul, matmul,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<F32>().Arg<Any>().Arg<S32>().Arg<S32>().Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jspec_quantized_matmul, quantized_matmul,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<F32>().Arg<Any>().Arg<Any>().Arg<S32>().Arg<S32>().RemainingArgs()
        .Ret<F32>().Attrs());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jspec_normalise, normalise,
    ffi::Ffi::Bind().Arg<F32>().Arg<Any>().Arg<S32>().Arg<S32>().Ret<F32>()
        .Attr<float>("eps").Attr<float>("offset").Attr<bool>("centre"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(jspec_tree_attention, tree_attention,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<F32>().Arg<ffi::Buffer<ffi::PRED>>().Arg<Any>().Arg<Any>().Arg<Any>()
        .Arg<Any>().Arg<S32>().Arg<S32>().Arg<S32>().Arg<S32>().Arg<S32>().Ret<F32>().Ret<F32>().Attr<float>("scale"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(jspec_write, write_lines, ffi::Ffi::Bind().Arg<Any>().Arg<S32>().Arg<Any>().Ret<Any>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jspec_threefry, encrypt_counters,
    ffi::Ffi::Bind().Arg<U32>().Arg<U32>().Ret<U32>().Ret<U32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jspec_likeliest, likeliest,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<F32>().Arg<S32>().Ret<F32>().Ret<S32>().Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jspec_reserve, reserve, ffi::Ffi::Bind().RemainingRets());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jspec_call_host, call_host,
    ffi::Ffi::Bind().RemainingArgs().Ret<S32>().Attr<std::string_view>("name"));
// clang-format on

extern "C" void jspec_set_host(Host function) { host = function; }

// How many of the builds in `library.py` this processor can run. Each needs what those before it do.
extern "C" int jspec_level() {
  int level = 1;
#if defined(__x86_64__)
#define HAS __builtin_cpu_supports
  bool avx512 = HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl");
  for (bool has : {HAS("avx2") && HAS("fma"), avx512, !!HAS("avx512vnni"), !!HAS("avx512bf16"), amx::usable()}) {
    if (!has) break;
    level++;
  }
#endif
  return level;
}
#pragma GCC visibility pop
