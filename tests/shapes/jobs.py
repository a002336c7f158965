"""Small jobs of the kinds that people size. Prints each one's peaks, as JSON."""

import gc
import json
import sys

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import torch_npu

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = dict(SIZES, vocab_size=512, pad_token_id=0)


def tokens(batch=2, length=128):
    return torch.randint(3, 512, (batch, length), device="npu")


def llama(**more):
    return hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT, num_key_value_heads=2, **more))


def train(model, loss_of=None, **options):
    model.to("npu").train()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], **options)
    for _ in range(2):
        loss = loss_of(model) if loss_of else model(ids := tokens(), labels=ids).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def bfloat16_llama():
    train(llama().bfloat16())


def eager_attention():
    train(llama(attn_implementation="eager", attention_dropout=0.1), fused=True)


def vit():
    config = hf.ViTConfig(**SIZES, image_size=64, patch_size=8, hidden_dropout_prob=0.1)
    images, labels = torch.randn(4, 3, 64, 64), torch.randint(2, (4,))
    train(hf.ViTForImageClassification(config), lambda model: model(images.npu(), labels=labels.npu()).loss)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(inplace=True))
        self.down = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(16, 64, 3, padding=1), nn.GroupNorm(8, 64), nn.SiLU())
        self.up = nn.ConvTranspose2d(64, 16, 2, stride=2)
        self.last = nn.Sequential(nn.Dropout2d(0.1), nn.Conv2d(96, 3, 1))

    def forward(self, images):
        low = self.down(high := self.first(images))
        return self.last(torch.cat([high, self.up(low), F.interpolate(low, scale_factor=2, mode="bilinear")], 1))


def unet():
    images = torch.randn(4, 3, 64, 64, device="npu")
    train(UNet(), lambda model: F.mse_loss(model(images), images))


def lora():
    import peft

    train(peft.get_peft_model(llama().bfloat16(), peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1)))


def checkpointing():
    model = llama(use_cache=False)
    model.gradient_checkpointing_enable()
    train(model)


def autocast_and_scaler():
    model, scaler = llama().npu(), torch.amp.GradScaler("npu", init_scale=256)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        with torch.autocast("npu", torch.float16):
            loss = model(ids := tokens(), labels=ids).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert scaler.get_scale() == 256


def fused_attention():
    def loss_of(layers):
        hidden = torch.randn(2, 256, 128, device="npu", dtype=torch.bfloat16)
        mask = torch.ones(256, 256, dtype=torch.bool, device="npu").triu(1)
        for layer in layers:
            query, key, value = layer(torch_npu.npu_rms_norm(hidden, layer.bias[:128])[0]).chunk(3, -1)
            mixed = torch_npu.npu_fusion_attention(query, key, value, 4, "BSH", atten_mask=mask, keep_prob=0.9)[0]
            hidden = hidden + torch_npu.npu_swiglu(torch.cat([mixed, hidden], -1))
        return hidden.float().square().mean()

    train(nn.ModuleList(nn.Linear(128, 384) for _ in range(2)).bfloat16(), loss_of)


def generate(**options):
    ids = tokens(4, 128)
    assert llama().npu().generate(ids, min_new_tokens=8, max_new_tokens=8, **options).shape == (4, 136)


def generation():
    generate(do_sample=False)


def sampling():
    generate(do_sample=True, top_k=50, top_p=0.9)


def beams():
    generate(num_beams=3)


def experts():
    train(hf.MixtralForCausalLM(hf.MixtralConfig(**TEXT, num_key_value_heads=2, output_router_logits=True)))


def experts_in_a_loop():
    config = hf.MixtralConfig(**TEXT, num_key_value_heads=2, experts_implementation="eager")
    train(hf.MixtralForCausalLM(config))


def lstm():
    inputs = torch.randn(16, 32, 64, device="npu")
    train(nn.LSTM(64, 128, 2), lambda model: model(inputs)[0].sum())


def compiled():
    layers = nn.Sequential(nn.Linear(128, 512), nn.GELU(), nn.Dropout(0.1), nn.LayerNorm(512), nn.Linear(512, 128))
    inputs, labels = torch.randn(512, 128, device="npu"), torch.randint(128, (512,), device="npu")
    train(layers, torch.compile(lambda model: F.cross_entropy(model(inputs), labels)))


def compiled_llama():
    train(torch.compile(llama(use_cache=False)))


if __name__ == "__main__":
    peaks = {}
    for name in sys.argv[1:]:
        torch.manual_seed(0)
        gc.collect()
        torch.npu.empty_cache()
        torch.npu.reset_peak_memory_stats()
        globals()[name]()
        peaks[name] = torch.npu.max_memory_allocated(), torch.npu.max_memory_reserved()
    print(json.dumps(peaks))
