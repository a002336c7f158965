# mypy: ignore-errors
"""Checks how activation checkpointing finds and restores a device's state."""

import unittest
import warnings

import torch
from torch.utils.checkpoint import DefaultDeviceType, check_backward_validity, get_device_states, set_device_states

DEVICE = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else torch.device("cpu")


class TestDeviceState(unittest.TestCase):
    @unittest.skipIf(DEVICE.type == "cpu", "it needs an accelerator")
    def test_get_device_states_finds_the_devices_of_nested_arguments(self):
        tensor = torch.ones(1, device=DEVICE)
        devices, states = get_device_states(torch.ones(1, device="cpu"), {"nested": [tensor]}, "text")
        self.assertEqual(devices, [tensor.get_device()])
        self.assertEqual(
            [state.tolist() for state in states], [torch.get_device_module(DEVICE).get_rng_state().tolist()]
        )

    @unittest.skipIf(DEVICE.type == "cpu", "it needs an accelerator")
    def test_set_device_states_rewinds_the_generator(self):
        devices, states = get_device_states(torch.ones(1, device=DEVICE))
        first = torch.rand(16, device=DEVICE).tolist()
        self.assertNotEqual(torch.rand(16, device=DEVICE).tolist(), first)
        set_device_states(devices, states, device_type=DEVICE.type)
        self.assertEqual(torch.rand(16, device=DEVICE).tolist(), first)

    def test_check_backward_validity_warns_when_nothing_needs_a_gradient(self):
        frozen = torch.ones(1, device=DEVICE)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            check_backward_validity([frozen, frozen.clone().requires_grad_()])
            self.assertEqual(caught, [])
            check_backward_validity([frozen, "text"])
        self.assertEqual(len(caught), 1)
        self.assertIn("None of the inputs have requires_grad=True", str(caught[0].message))


class TestDefaultDeviceType(unittest.TestCase):
    def setUp(self):
        self.addCleanup(DefaultDeviceType.set_device_type, DefaultDeviceType.get_device_type())

    def test_set_device_type_is_remembered(self):
        for name in (DEVICE.type, "meta"):
            DefaultDeviceType.set_device_type(name)
            self.assertEqual(DefaultDeviceType.get_device_type(), name)

    def test_get_device_type_names_a_device(self):
        DefaultDeviceType.set_device_type(DEVICE.type)
        self.assertEqual(DefaultDeviceType.get_device_type(), DEVICE.type)


if __name__ == "__main__":
    unittest.main()
