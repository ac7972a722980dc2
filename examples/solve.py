"""Conjugate gradients in a `while_loop`: one graph, however many iterations an input needs. Checked against eager.

    python examples/solve.py

Without a GPU it runs on the CPU, on the rehearsal backend.
"""

import sys

import torch

import graphreplay as gr

SQUARED_RESIDUAL, MOST_ITERATIONS = 1e-6, 1000
SCALES = (1, 0.1, 10, 0.01, 3, 0.3)


def operator(v):
    return 4 * v - 0.999 * v.roll(1, 0) - 0.999 * v.roll(-1, 0) - 0.999 * v.roll(1, 1) - 0.999 * v.roll(-1, 1)


def is_far(x, residual, direction, error, count):
    return error > SQUARED_RESIDUAL


def improve(x, residual, direction, error, count):
    image = operator(direction)
    step = error / (direction * image).sum()
    residual = residual - step * image
    new_error = (residual * residual).sum()
    return x + step * direction, residual, residual + new_error / error * direction, new_error, count + 1


def solve(field):
    start = torch.zeros_like(field), field, field, (field * field).sum(), field.new_zeros((), dtype=torch.int64)
    x, *_, count = gr.while_loop(is_far, improve, start, max_iterations=MOST_ITERATIONS)
    return x, count


def main():
    on_gpu = torch.cuda.is_available() and gr.is_supported()
    device, backend, size = ("cuda", "cuda", 256) if on_gpu else ("cpu", "rehearsal", 32)
    print(f"Solving {size} x {size} fields, on the {backend} backend.\n")
    fast_solve = gr.graphed(solve, backend=backend)
    torch.manual_seed(0)
    for scale in SCALES:
        field = scale * torch.randn(size, size, device=device)
        (x, count), (plain_x, plain_count) = fast_solve(field), solve(field)
        print(f"scale {scale:<5} {count.item():4} iterations, largest error {(operator(x) - field).abs().max():.1e}")
        if count != plain_count or not torch.allclose(x, plain_x, rtol=1e-4, atol=1e-5):
            sys.exit("FAILED: the solution differs from eager's.")
    report = gr.report(fast_solve)
    print(f"\n{report}")
    if (report.captures, report.replays) != (1, len(SCALES) - 2):
        sys.exit("FAILED: one graph did not serve all calls after the warm-up; the report says why.")


if __name__ == "__main__":
    main()
