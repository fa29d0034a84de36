"""The Gluon back end: real threads, registers and shared memory, for NVIDIA's sm_80 and later."""
