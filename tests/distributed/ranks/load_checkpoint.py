"""One process loads what training.py saved on two."""

import os

import torch.distributed.checkpoint as checkpoint
from models import assert_trained_as_one_process, mlp

model = mlp().npu()
checkpoint.load({"model": model.state_dict()}, checkpoint_id=os.path.join(os.environ["TEST_FOLDER"], "checkpoint"))
assert_trained_as_one_process(model.state_dict())
