"""transformers' pipelines, which have to choose the device by themselves."""

import json

import numpy
import pytest
import transformers
from PIL import Image

from libraries.models import SIZES, TEXTS, bert, language_model, on_both, saved, sources, tokenizer

SOUND = numpy.sin(numpy.linspace(0, 90, 16000, dtype="float32") ** 2)


def through_pipeline(task, model, inputs, **options):
    def compute(device):
        pipeline = transformers.pipeline(task, model, **({} if device == "npu" else {"device": device}))
        return pipeline(inputs, **options)

    return on_both(compute)


def assert_same_labels(on_npu, on_cpu):
    assert on_npu and on_npu == [{**each, "score": pytest.approx(each["score"], abs=1e-4)} for each in on_cpu]


@pytest.mark.parametrize("source", sources("distilbert/distilgpt2"))
def test_text_generation(source, tmp_path):
    model = saved(tmp_path, language_model(), tokenizer()) if source == "tiny" else source
    on_npu, on_cpu = through_pipeline("text-generation", model, TEXTS[0], do_sample=False, max_new_tokens=8)
    assert on_npu == on_cpu and len(on_npu[0]["generated_text"]) > len(TEXTS[0])


@pytest.mark.parametrize("source", sources("distilbert/distilbert-base-uncased-finetuned-sst-2-english"))
def test_text_classification(source, tmp_path):
    head = transformers.AutoModelForSequenceClassification
    model = saved(tmp_path, bert(head), tokenizer()) if source == "tiny" else source
    assert_same_labels(*through_pipeline("text-classification", model, TEXTS, batch_size=2))


def test_fill_mask(tmp_path):
    model = saved(tmp_path, bert(transformers.AutoModelForMaskedLM), tokenizer())
    assert_same_labels(*through_pipeline("fill-mask", model, "the <mask> sat ."))


@pytest.mark.parametrize("source", sources("google/vit-base-patch16-224"))
def test_image_classification(source, tmp_path):
    if source == "tiny":
        config = transformers.ViTConfig(**SIZES, image_size=32, patch_size=8, num_labels=7, initializer_range=0.3)
        processor = transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})
        source = saved(tmp_path, transformers.ViTForImageClassification(config), processor)
    picture = Image.effect_mandelbrot((64, 48), (-2, -1, 1, 1), 30).convert("RGB")
    assert_same_labels(*through_pipeline("image-classification", source, picture))


def tiny_recogniser(folder):
    letters = ["<pad>", "<s>", "</s>", "<unk>", "|", *"abcdefg"]
    (folder / "vocab.json").write_text(json.dumps({letter: index for index, letter in enumerate(letters)}))
    config = transformers.Wav2Vec2Config(**SIZES, vocab_size=len(letters), conv_dim=[16] * 7)
    spelling = transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"))
    return saved(folder, transformers.Wav2Vec2ForCTC(config), spelling, transformers.Wav2Vec2FeatureExtractor())


@pytest.mark.parametrize("source", sources("openai/whisper-tiny"))
def test_speech_recognition(source, tmp_path):
    if source == "tiny":
        source, options = tiny_recogniser(tmp_path), {}
    else:
        options = {"generate_kwargs": {"max_new_tokens": 8, "num_beams": 1}}
    on_npu, on_cpu = through_pipeline(
        "automatic-speech-recognition", source, SOUND, return_timestamps="word", **options
    )
    assert on_npu == on_cpu and on_npu["text"]
