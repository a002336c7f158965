import datasets
import pytest
import sentence_transformers
import transformers
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

from helpers import assert_same
from libraries.models import CLOSE, TEXTS, bert, computing_on, saved, sources, tokenizer


@pytest.mark.parametrize("source", sources("sentence-transformers/all-MiniLM-L6-v2"))
def test_embedding_and_search(source, tmp_path):
    source = saved(tmp_path, bert(), tokenizer()) if source == "tiny" else source
    on_npu, on_cpu = (
        sentence_transformers.SentenceTransformer(source, device=device).encode(TEXTS, convert_to_tensor=True)
        for device in (None, "cpu")
    )
    assert_same(on_npu, on_cpu, **CLOSE)
    hits = sentence_transformers.util.semantic_search(on_npu, on_npu, top_k=1)
    assert [hit["corpus_id"] for (hit,) in hits] == list(range(len(TEXTS)))


def test_a_cross_encoder(tmp_path):
    source = saved(tmp_path, bert(transformers.AutoModelForSequenceClassification), tokenizer())
    pairs = [(TEXTS[0], text) for text in TEXTS]
    on_npu, on_cpu = (
        sentence_transformers.CrossEncoder(source, device=device).predict(pairs, convert_to_tensor=True)
        for device in (None, "cpu")
    )
    assert_same(on_npu, on_cpu, **CLOSE)


def test_training(tmp_path):
    model = sentence_transformers.SentenceTransformer(saved(tmp_path, bert(), tokenizer()))
    settings = sentence_transformers.SentenceTransformerTrainingArguments(
        tmp_path / "run", max_steps=12, learning_rate=3e-3, logging_steps=4, report_to="none", disable_tqdm=True
    )
    data = datasets.Dataset.from_dict({"anchor": TEXTS, "positive": TEXTS[::-1]})
    trainer = sentence_transformers.SentenceTransformerTrainer(
        model, settings, train_dataset=data, loss=MultipleNegativesRankingLoss(model)
    )
    with computing_on("npu"):
        trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < losses[0]
