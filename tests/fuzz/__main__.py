import os
import sys

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("TL2TRITON_VERIFY", "1")
# Workers are forked from a process that has asked for a GPU, which must leave CUDA uninitialised.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

from tests.fuzz.campaign import main

if __name__ == "__main__":
    sys.exit(main())
