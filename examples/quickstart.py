"""Runs a TileLang GEMM and a flash attention on tl2triton, checks them, and shows the Triton they became."""

import torch

import tl2triton


def main():
    tl2triton.install()  # from here on, `import tilelang` gives tl2triton
    import attention
    import gemm

    device, size = ("cuda", 1024) if torch.cuda.is_available() else ("cpu", 256)

    matmul = gemm.gemm(size, size, size)
    a, b = gemm.inputs(size, size, size, device)
    torch.testing.assert_close(matmul(a, b), gemm.reference(a, b), rtol=1e-2, atol=1e-2)

    flash = attention.attention(1, size, 2, 64, causal=True)
    q, k, v = attention.inputs(1, size, 2, 64, device)
    torch.testing.assert_close(flash(q, k, v), attention.reference(q, k, v, causal=True), rtol=1e-2, atol=1e-2)

    print(matmul.get_kernel_source())
    print(flash.with_options(backend="triton").get_kernel_source())  # on Hopper it runs as Gluon, which is far longer
    where = torch.cuda.get_device_name() if device == "cuda" else "the CPU, in Triton's interpreter"
    print(f"The GEMM and the attention above match PyTorch on {where}.")


if __name__ == "__main__":
    main()
