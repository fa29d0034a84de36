"""Fits a kernel to the device: storage, barriers, warps, stages, access forms and the order of blocks."""
