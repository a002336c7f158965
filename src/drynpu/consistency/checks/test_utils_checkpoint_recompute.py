# mypy: ignore-errors
"""Checks activation checkpointing on the current accelerator, or else on the CPU."""

import contextlib
import functools
import unittest

import torch
import torch.utils.checkpoint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import (
    CheckpointError,
    CheckpointFunction,
    CheckpointPolicy,
    checkpoint,
    checkpoint_sequential,
    create_selective_checkpoint_contexts,
    noop_context_fn,
    set_checkpoint_debug_enabled,
    set_checkpoint_early_stop,
)

DEVICE = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else torch.device("cpu")


def make_input():
    return torch.linspace(0.1, 1, 8, device=DEVICE).requires_grad_()


def wave(x):
    return x.sin().cos()


def wave_gradient(x):
    return -x.sin().sin() * x.cos()


def changes_on_recompute():
    sizes = iter([8, 4])
    return lambda x: x[: next(sizes)].sin()


class CountSines(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func is torch.ops.aten.sin.default
        return func(*args, **(kwargs or {}))


def recomputed_sines(context_fn):
    """How often backward computes the sine again. The derivatives of sin and exp need none."""
    y = checkpoint(lambda t: t.sin().exp(), make_input(), use_reentrant=False, context_fn=context_fn)
    with CountSines() as sines:
        y.sum().backward()
    return sines.count


class TestRecompute(unittest.TestCase):
    def test_checkpoint_recomputes_and_gives_the_same_gradient(self):
        for use_reentrant in (False, True):
            with self.subTest(use_reentrant=use_reentrant):
                x, calls = make_input(), []
                y = checkpoint(lambda t, calls=calls: calls.append(1) or wave(t), x, use_reentrant=use_reentrant)
                torch.testing.assert_close(y, wave(x))
                y.sum().backward()
                self.assertEqual(len(calls), 2)
                torch.testing.assert_close(x.grad, wave_gradient(x))

    def test_checkpoint_replays_the_random_numbers(self):
        for use_reentrant in (False, True):
            with self.subTest(use_reentrant=use_reentrant):
                x = torch.ones(256, device=DEVICE, requires_grad=True)
                y = checkpoint(lambda t: t * torch.rand_like(t), x, use_reentrant=use_reentrant)
                y.sum().backward()
                torch.testing.assert_close(x.grad, y)

    def test_checkpoint_refuses_keywords_when_reentrant(self):
        with self.assertRaisesRegex(ValueError, "Unexpected keyword arguments"):
            checkpoint(lambda t, scale: t * scale, make_input(), use_reentrant=True, scale=2)

    def test_checkpoint_sequential_recomputes_all_but_the_last_segment(self):
        calls = []

        def layer(number, x):
            calls.append(number)
            return x.sin()

        x, plain = make_input(), make_input()
        y = checkpoint_sequential([functools.partial(layer, number) for number in range(4)], 2, x, use_reentrant=True)
        expected = plain.sin().sin().sin().sin()
        torch.testing.assert_close(y, expected)
        (y.sum() + expected.sum()).backward()
        self.assertEqual(calls, [0, 1, 2, 3, 0, 1])
        torch.testing.assert_close(x.grad, plain.grad)

    def test_checkpoint_function_is_the_reentrant_form(self):
        x = make_input()
        y = CheckpointFunction.apply(wave, True, x)
        torch.testing.assert_close(y, wave(x))
        with self.assertRaisesRegex(RuntimeError, "use_reentrant=True"):
            torch.autograd.grad(y.sum(), x, retain_graph=True)
        y.sum().backward()
        torch.testing.assert_close(x.grad, wave_gradient(x))

    def test_checkpoint_error_is_raised_when_the_recomputation_differs(self):
        self.assertTrue(issubclass(CheckpointError, RuntimeError))
        y = checkpoint(changes_on_recompute(), make_input(), use_reentrant=False)
        with self.assertRaisesRegex(CheckpointError, "different metadata"):
            y.sum().backward()

    def test_set_checkpoint_debug_enabled_overrides_the_argument(self):
        for enabled in (True, False):
            with self.subTest(enabled=enabled):
                with set_checkpoint_debug_enabled(enabled):
                    y = checkpoint(changes_on_recompute(), make_input(), use_reentrant=False, debug=not enabled)
                with self.assertRaises(RuntimeError) as caught:
                    y.sum().backward()
                self.assertEqual("Operations executed during" in str(caught.exception), enabled)

    def test_set_checkpoint_early_stop_decides_whether_recompute_runs_to_the_end(self):
        for early_stop, expected in ((True, 1), (False, 2)):
            with self.subTest(early_stop=early_stop):
                ends = []
                with set_checkpoint_early_stop(early_stop):
                    y = checkpoint(lambda t, ends=ends: (t.sin(), ends.append(1))[0], make_input(), use_reentrant=False)
                y.sum().backward()
                self.assertEqual(len(ends), expected)

    def test_noop_context_fn_changes_nothing(self):
        self.assertEqual([type(context) for context in noop_context_fn()], [contextlib.nullcontext] * 2)
        self.assertEqual(recomputed_sines(noop_context_fn), 1)

    def test_create_selective_checkpoint_contexts_saves_the_listed_operators(self):
        for saved, expected in (([torch.ops.aten.sin.default], 0), ([], 1)):
            self.assertEqual(recomputed_sines(functools.partial(create_selective_checkpoint_contexts, saved)), expected)

    def test_create_selective_checkpoint_contexts_refuses_a_bad_policy(self):
        with self.assertRaisesRegex(TypeError, "function or a list"):
            create_selective_checkpoint_contexts(3)
        with self.assertRaisesRegex(ValueError, "OpOverload"):
            create_selective_checkpoint_contexts([torch.ops.aten.sin])

    def test_checkpoint_policy_decides_what_is_recomputed(self):
        recomputed = {
            CheckpointPolicy.MUST_SAVE: 0,
            CheckpointPolicy.PREFER_SAVE: 0,
            CheckpointPolicy.MUST_RECOMPUTE: 1,
            CheckpointPolicy.PREFER_RECOMPUTE: 1,
        }
        self.assertEqual(len(recomputed), 4)
        for policy, expected in recomputed.items():
            context_fn = functools.partial(create_selective_checkpoint_contexts, lambda *_, policy=policy, **__: policy)
            self.assertEqual(recomputed_sines(context_fn), expected, policy)

    def test_sac_ignored_ops_are_kept_from_the_policy(self):
        asked = []
        context_fn = functools.partial(create_selective_checkpoint_contexts, lambda _, op, *a, **k: asked.append(op))
        checkpoint(lambda t: t.detach().sin(), make_input(), use_reentrant=False, context_fn=context_fn)
        self.assertIn(torch.ops.aten.detach.default, torch.utils.checkpoint.SAC_IGNORED_OPS)
        self.assertEqual(asked, [torch.ops.aten.sin.default])

    @unittest.skipUnless(hasattr(torch.utils.checkpoint, "GraphExecGroup"), "this torch has no GraphExecGroup")
    def test_graph_exec_group_shares_one_recomputation(self):
        x, z, calls = make_input(), make_input(), []
        first, second = checkpoint(lambda a, b: calls.append(1) or (a.sin(), b.sin()), x, z, use_reentrant=False)
        with torch.utils.checkpoint.GraphExecGroup():
            first.sum().backward()
            second.sum().backward()
        self.assertEqual(len(calls), 2)
        torch.testing.assert_close(z.grad, z.cos())


if __name__ == "__main__":
    unittest.main()
