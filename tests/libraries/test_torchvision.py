"""torchvision, whose operators are compiled against one torch: `make test-torchvision` installs a matching pair."""

import copy

import pytest
import torch
import torchvision
from torchvision import ops, tv_tensors
from torchvision.transforms import v2

from helpers import assert_same

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def boxes(count, size=16):
    corners = torch.rand(count, 2) * size / 2
    return torch.cat([corners, corners + 1 + torch.rand(count, 2) * (size / 2 - 1)], dim=1)


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v3_small"])
def test_a_classifier_forward_and_backward(name):
    on_cpu = torchvision.models.get_model(name, num_classes=5, **({"dropout": 0} if "mobile" in name else {}))
    on_npu, pictures, labels = copy.deepcopy(on_cpu).to("npu"), torch.rand(4, 3, 64, 64), torch.arange(4)
    losses = [
        torch.nn.functional.cross_entropy(model(pictures.to(device)), labels.to(device))
        for model, device in ((on_npu, "npu"), (on_cpu, "cpu"))
    ]
    assert_same(*losses, **CLOSE)
    torch.autograd.backward(losses)
    for ours, theirs in zip(on_npu.parameters(), on_cpu.parameters(), strict=True):
        assert_same(ours.grad, theirs.grad, **CLOSE)


@pytest.fixture
def detector():
    return torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn(
        weights_backbone=None, num_classes=3, min_size=64, max_size=64, rpn_score_thresh=0, box_batch_size_per_image=8
    )


def test_a_detector_finds_the_cpus_boxes(detector):
    picture = torch.rand(3, 64, 64)
    with torch.no_grad():
        (expected,) = detector.eval()([picture])
        (found,) = detector.to("npu")([picture.to("npu")])
    assert len(expected["boxes"])
    for name in expected:
        assert_same(found[name], expected[name], **CLOSE)


def test_a_detector_trains(detector):
    targets = [{"boxes": boxes(2, 64).to("npu"), "labels": torch.tensor([1, 2], device="npu")} for _ in range(2)]
    losses = detector.to("npu")(list(torch.rand(2, 3, 64, 64, device="npu")), targets)
    sum(losses.values()).backward()
    gradient = detector.backbone.body["0"][0].weight.grad
    assert gradient.device.type == "npu" and gradient.isfinite().all() and gradient.any()


TRANSFORMS = [
    v2.Resize((20, 24)), v2.Resize(12, v2.InterpolationMode.BICUBIC), v2.RandomResizedCrop(16), v2.CenterCrop(12),
    v2.RandomHorizontalFlip(1), v2.Pad(2, fill=1), v2.RandomRotation(30), v2.RandomAffine(20, shear=5),
    v2.RandomPerspective(p=1), v2.ElasticTransform(5, 1), v2.ColorJitter(0.4, 0.4, 0.4, 0.2), v2.GaussianBlur(3),
    v2.RandomEqualize(1), v2.RandomAutocontrast(1), v2.RandomAdjustSharpness(2, 1), v2.RandomPosterize(4, 1),
    v2.Grayscale(), v2.RandomErasing(1),
    v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5] * 3, [0.2] * 3)]),
]  # fmt: skip


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32], ids=str)
@pytest.mark.parametrize("transform", TRANSFORMS, ids=lambda transform: type(transform).__name__)
def test_a_transform(transform, dtype):
    sample = (
        tv_tensors.Image(v2.functional.to_dtype(torch.rand(3, 32, 32), dtype, scale=True)),
        tv_tensors.BoundingBoxes(boxes(3, 32), format="XYXY", canvas_size=(32, 32)),
        tv_tensors.Mask(torch.randint(2, (32, 32), dtype=torch.uint8)),
    )
    results = []
    for device in ("npu", "cpu"):
        torch.manual_seed(1)
        results.append(transform(*(part.to(device) for part in sample)))
    for on_npu, on_cpu in zip(*results, strict=True):
        assert type(on_npu) is type(on_cpu)
        # Off the CPU, torchvision resizes bytes as floats.
        rounds = isinstance(on_cpu, tv_tensors.Image) and on_cpu.dtype == torch.uint8 and "Resize" in repr(transform)
        assert_same(on_npu, on_cpu, **({"rtol": 0, "atol": 2} if rounds else {}))


def test_nms():
    arguments = boxes(40), torch.rand(40), torch.randint(3, (40,))
    on_npu = [tensor.to("npu") for tensor in arguments]
    assert_same(ops.nms(*on_npu[:2], 0.4), ops.nms(*arguments[:2], 0.4))
    assert_same(ops.batched_nms(*on_npu, 0.4), ops.batched_nms(*arguments, 0.4))


def regions():
    return torch.randn(2, 8, 16, 16), torch.cat([torch.randint(2, (5, 1)), boxes(5)], dim=1)


def deformation():
    return torch.randn(2, 4, 8, 8), torch.randn(2, 18, 6, 6), torch.randn(3, 4, 3, 3), torch.randn(3)


OPERATORS = {
    "roi_align": (regions, {"output_size": 2}),
    "roi_pool": (regions, {"output_size": 2}),
    "ps_roi_align": (regions, {"output_size": 2}),
    "ps_roi_pool": (regions, {"output_size": 2}),
    "deform_conv2d": (deformation, {}),
}


@pytest.mark.parametrize("autocast", [None, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_forward_and_backward(name, autocast):
    make, options = OPERATORS[name]
    first, *others = make()
    results = []
    for device in ("npu", "cpu"):
        features = first.to(device, copy=True).requires_grad_()
        with torch.autocast(device, autocast, enabled=bool(autocast)):
            output = getattr(ops, name)(features, *(tensor.to(device) for tensor in others), **options)
        output.square().sum().backward()
        results.append((output, features.grad))
    for on_npu, on_cpu in zip(*results, strict=True):
        assert_same(on_npu, on_cpu)


def test_autocast_does_not_convert_for_torchvision():
    """torchvision registers its conversions for other devices only, so this fails on the card too."""
    pictures, places = (tensor.to("npu") for tensor in regions())
    with torch.autocast("npu"):
        features = torch.nn.Conv2d(8, 8, 1).to("npu")(pictures)
        with pytest.raises(RuntimeError, match="same type"):
            ops.roi_align(features, places, 2)
        pooled = ops.roi_align(features.float(), places, 2)
    assert_same(pooled, ops.roi_align(features.float().cpu(), places.cpu(), 2))
