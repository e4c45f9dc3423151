"""What every layer may use: progress, validation, the disk cache and the host's memory."""

import time

IMPORTED_AT = time.time()  # a source file that is newer may differ from the code that runs
