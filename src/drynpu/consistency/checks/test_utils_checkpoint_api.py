# mypy: ignore-errors
"""Checks detach_variable and SelectiveCheckpointContext on the current accelerator, or else on the CPU."""

import functools
import inspect
import unittest

import torch
from torch.utils.checkpoint import (
    CheckpointPolicy,
    SelectiveCheckpointContext,
    checkpoint,
    create_selective_checkpoint_contexts,
    detach_variable,
)

DEVICE = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else torch.device("cpu")
HAS_OP_OUTPUT = "op_output" in inspect.signature(SelectiveCheckpointContext).parameters
# From 2.13 the policy's answers are remembered, and it is not asked again during recompute.
ASKS_DURING_RECOMPUTE = tuple(int(part) for part in torch.__version__.split(".")[:2]) < (2, 13)


class TestDetachVariable(unittest.TestCase):
    def test_detach_variable_cuts_the_graph_and_keeps_the_rest(self):
        computed = torch.arange(4.0, device=DEVICE, requires_grad=True) * 2
        frozen = torch.ones(2, device=DEVICE)
        marker = object()

        detached = detach_variable((computed, frozen, marker))

        self.assertIsInstance(detached, tuple)
        self.assertEqual(len(detached), 3)
        self.assertIs(detached[2], marker)
        for result, original in zip(detached, (computed, frozen), strict=False):
            self.assertIsNot(result, original)
            self.assertEqual(result.device.type, DEVICE.type)
            self.assertEqual(result.requires_grad, original.requires_grad)
            self.assertIsNone(result.grad_fn)
            self.assertTrue(result.is_leaf)
            self.assertEqual(result.data_ptr(), original.data_ptr())
            self.assertEqual(result.tolist(), original.tolist())

    def test_detach_variable_refuses_anything_but_a_tuple(self):
        tensor = torch.ones(2, device=DEVICE)
        for inputs in ([tensor], tensor):
            with self.assertRaisesRegex(RuntimeError, "Only tuple of tensors is supported"):
                detach_variable(inputs)


class TestSelectiveCheckpointContext(unittest.TestCase):
    def test_holds_what_it_is_given(self):
        for is_recompute in (False, True):
            self.assertIs(SelectiveCheckpointContext(is_recompute=is_recompute).is_recompute, is_recompute)
        with self.assertRaises(TypeError):
            SelectiveCheckpointContext(False)
        if HAS_OP_OUTPUT:
            output = torch.ones(2, device=DEVICE)
            self.assertIs(SelectiveCheckpointContext(is_recompute=False, op_output=output).op_output, output)
            self.assertIsNone(SelectiveCheckpointContext(is_recompute=False).op_output)

    def test_is_passed_to_the_policy(self):
        contexts = []

        def policy(context, op, *args, **kwargs):
            if op is torch.ops.aten.sin.default:
                contexts.append(context)
            return CheckpointPolicy.PREFER_RECOMPUTE

        x = torch.linspace(0, 1, 4, device=DEVICE, requires_grad=True)
        context_fn = functools.partial(create_selective_checkpoint_contexts, policy)
        y = checkpoint(lambda t: t.sin().cos(), x, use_reentrant=False, context_fn=context_fn)
        self.assertEqual([context.is_recompute for context in contexts], [False])
        y.sum().backward()

        phases = [False, True] if ASKS_DURING_RECOMPUTE else [False]
        self.assertEqual([context.is_recompute for context in contexts], phases)
        for context in contexts:
            self.assertIsInstance(context, SelectiveCheckpointContext)
        if HAS_OP_OUTPUT:
            torch.testing.assert_close(contexts[0].op_output, x.sin())
        torch.testing.assert_close(x.grad, -x.sin().sin() * x.cos())


if __name__ == "__main__":
    unittest.main()
