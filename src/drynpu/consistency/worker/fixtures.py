"""Small objects to call an API with, as source. One may name another, and `device_type`."""

from __future__ import annotations

# By variable. A definition goes at the top of a test file, and the rest into the test.
FIXTURES = {
    "x": "x = torch.tensor([[1.0, -2.0, 3.0], [0.5, 4.0, -1.5]], device=device_type)",
    "y": "y = torch.tensor([[0.25, 0.5, 0.75], [0.125, 0.625, 0.375]], device=device_type)",
    "vector": "vector = torch.tensor([0.5, 0.125, 0.25, 0.75, 0.625, 0.375], device=device_type)",
    "square": "square = torch.tensor([[4.0, 1.0, 0.5], [1.0, 3.0, 0.0], [0.5, 0.0, 2.0]], device=device_type)",
    "leaf": "leaf = torch.tensor([[1.0, -2.0, 3.0], [0.5, 4.0, -1.5]], device=device_type, requires_grad=True)",
    "half": "half = torch.tensor([[1.0, -2.0, 3.0], [0.5, 4.0, -1.5]], dtype=torch.float16, device=device_type)",
    "scalar": "scalar = torch.tensor(2.0, device=device_type)",
    "positions": "positions = torch.tensor([1, 0], device=device_type)",
    "flags": "flags = torch.tensor([[True, False, True], [False, False, True]], device=device_type)",
    "batch": "batch = torch.linspace(-1, 1, 12).reshape(2, 2, 3).to(device_type)",
    "image": "image = torch.linspace(-1, 1, 32).reshape(1, 2, 4, 4).to(device_type)",
    "waves": "waves = torch.tensor([1 + 2j, 3 - 1j], device=device_type)",
    "parameter": "parameter = torch.nn.Parameter(torch.tensor([1.0, -2.0, 3.0], device=device_type))",
    "double": "def double(x):\n    return x * 2",
    "rectify": "def rectify(x):\n    return torch.relu(x)",
    "squash": "def squash(x):\n    return torch.sigmoid(x)",
    "first": "def first(value, *args, **kwargs):\n    return value",
    "calls": "calls = []",
    "record": "def record(*args, **kwargs):\n    calls.append(len(args))",
    "Net": """\
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(3, 2)
        self.register_buffer("offset", torch.tensor([0.5, -0.5]))

    def forward(self, x):
        return torch.relu(self.linear(x)) + self.offset""",
    "module": "module = Net().to(device_type)",
    "layer": "layer = torch.nn.Linear(3, 2).to(device_type)",
    "trained": "trained = Net().to(device_type)\ntrained(x).sum().backward()",
    "state": "state = {name: value + 1 for name, value in Net().to(device_type).state_dict().items()}",
    "optimizer": "optimizer = torch.optim.SGD(trained.parameters(), lr=0.1, momentum=0.9)",
    "scheduler": "scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1)",
    "dataset": "dataset = torch.utils.data.TensorDataset(vector)",
    "packed": "packed = torch.nn.utils.rnn.pack_sequence([x, y[:1]])",
    "scripted": "scripted = torch.jit.script(module)",
    "traced": "traced = torch.jit.trace(module, x)",
    "graph_module": "graph_module = torch.fx.symbolic_trace(module)",
    "graph": "graph = graph_module.graph",
    "node": 'node = next(node for node in graph.nodes if node.op == "call_function")',
    "input_node": "input_node = next(iter(graph.nodes))",
    "tracer": "tracer = torch.fx.Tracer()\ntracer.trace(module)",
    "proxy": "proxy = torch.fx.Proxy(node)",
    "exported": "exported = torch.export.export(module, (x,))",
    "source": 'source = torch._dynamo.source.ConstantSource("x")',
    "shape_env": "shape_env = torch.fx.experimental.symbolic_shapes.ShapeEnv()",
    "symbol": "symbol = shape_env.create_symbol(5, source)",
    "symint": "symint = shape_env.create_symintnode(symbol, hint=5)",
    "unbacked": "unbacked = shape_env.create_unbacked_symint()",
    "fake_mode": "fake_mode = torch._subclasses.FakeTensorMode(shape_env=shape_env)",
    "fake": "fake = fake_mode.from_tensor(x)",
    "folder": "folder = tempfile.mkdtemp()\nself.addCleanup(shutil.rmtree, folder, ignore_errors=True)",
    "saved": 'saved = os.path.join(folder, "saved.pt")\ntorch.save({"x": x}, saved)',
    "stream": "stream = io.BytesIO()",
    # It waits for a key that it lacks, and a search gives up after two calls that hang.
    "store": """\
store = torch.distributed.HashStore()
store.set_timeout(datetime.timedelta(seconds=0.1))
store.set("name", "value")""",
    "group": """\
backend = "gloo" if device_type == "cpu" else "hccl"
torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)
self.addCleanup(torch.distributed.destroy_process_group)
group = torch.distributed.group.WORLD""",
    "bucket": """\
buckets = []
parallel = torch.nn.parallel.DistributedDataParallel(module, process_group=group)
parallel.register_comm_hook(buckets, keep_bucket)
parallel(x).sum().backward()
bucket = buckets[0]""",
    "keep_bucket": """\
def keep_bucket(state, bucket):
    if state is not None:
        state.append(bucket)
    return torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks.noop_hook(state, bucket)""",
    "mesh": "mesh = torch.distributed.device_mesh.DeviceMesh.from_group(group, device_type)",
    "checkpoint": 'checkpoint = torch.distributed.checkpoint.save({"x": x}, checkpoint_id=folder, no_dist=True)',
    "save_planner": """\
save_planner = torch.distributed.checkpoint.DefaultSavePlanner()
save_planner.set_up_planner({"x": x}, is_coordinator=True)""",
    "load_planner": """\
load_planner = torch.distributed.checkpoint.DefaultLoadPlanner()
load_planner.set_up_planner({"x": y}, checkpoint, is_coordinator=True)""",
    "profile": "with torch.autograd.profiler.profile() as profile:\n    torch.ones(2).sum()",
    "exporter": "exporter = torch.package.PackageExporter(stream)\nexporter.save_source_string('sample', 'value = 1')",
    "importer": """\
exporter.close()
importer = torch.package.PackageImporter(io.BytesIO(stream.getvalue()))""",
}

# What shows that a fixture works. If it differs on the npu before the API is called, the API is not to blame.
BASELINES = {"double": "double(x)", "rectify": "rectify(x)", "module": "module(x)", "layer": "layer(x)"}

TENSORS = ["x", "y", "vector", "square", "leaf", "positions", "half", "flags", "batch", "image", "scalar", "waves"]
FUNCTIONS = ["double", "first", "record", "rectify", "module", "torch.relu", "lambda: 3"]
STRINGS = ['"name"', '"linear"', '"offset"', '"x"', '"key"', '"1 + 1"', '""']

# By the name of a class. Any other class is built from its own signature.
BY_CLASS = {
    "Tensor TensorBase": [*TENSORS, "parameter"],
    "Parameter": ["parameter"],
    "int": ["2", "1", "0", "3", "-1"],
    "float Number Real": ["0.5", "2.0", "0.0"],
    "bool": ["True", "False"],
    "str": STRINGS,
    "bytes": ['b"value"'],
    "Callable function method": FUNCTIONS,
    "type": ["torch.nn.Linear", "int", "Net", "torch.Tensor"],
    "dtype": ["torch.float16", "torch.float32", "torch.int64"],
    "device": ["torch.device(device_type)", "torch.device(device_type, 0)"],
    "layout": ["torch.strided"],
    "memory_format": ["torch.contiguous_format"],
    "Size": ["torch.Size([2, 3])", "torch.Size([0, 0])"],
    "Generator": ["torch.Generator().manual_seed(1)"],
    "UntypedStorage StorageBase _StorageBase": ["x.untyped_storage()"],
    "TypedStorage": ["x.storage()"],
    "timedelta": ["datetime.timedelta(seconds=1)"],
    "PathLike Path": ["pathlib.Path(folder)", "pathlib.Path(saved)"],
    "BytesIO IO BinaryIO IOBase": ["stream"],
    "Exception BaseException": ['ValueError("message")'],
    "Module": ["module", "layer", "trained"],
    "Sequential": ["torch.nn.Sequential(layer, torch.nn.ReLU())"],
    "Optimizer": ["optimizer"],
    "LRScheduler": ["scheduler"],
    "Dataset Sized": ["dataset"],
    "Sampler": ["torch.utils.data.SequentialSampler(dataset)"],
    "PackedSequence": ["packed"],
    "Distribution": ["torch.distributions.Normal(x, y)"],
    "ScriptModule RecursiveScriptModule": ["scripted", "traced"],
    "ScriptFunction": ["torch.jit.script(double)"],
    "GraphModule": ["graph_module"],
    "torch.fx.graph.Graph": ["graph"],
    "torch.fx.node.Node": ["node", "input_node"],
    "torch.Graph": ["scripted.graph"],
    "torch.Node": ["next(scripted.graph.nodes())"],
    "Tracer TracerBase": ["tracer"],
    "Proxy": ["proxy"],
    "ExportedProgram": ["exported"],
    "OpOverload OperatorBase": ["torch.ops.aten.add.Tensor"],
    "OpOverloadPacket": ["torch.ops.aten.add"],
    "Source": ["source"],
    "ShapeEnv": ["shape_env"],
    "Symbol": ["symbol"],
    "Expr Basic": ["symbol + 1", "symbol", "symbol > 2", "sympy.Integer(3)"],
    "Boolean Rel Relational SympyBoolean": ["symbol > 2", "sympy.Eq(symbol, 5)"],
    "SymInt": ["symint", "unbacked"],
    "SymBool": ["symint > 2"],
    "SymFloat": ["symint / 2"],
    "SymNode": ["symint.node"],
    "ValueRanges": ["torch.utils._sympy.value_ranges.ValueRanges(2, 8)"],
    "FakeTensorMode": ["fake_mode"],
    "FakeTensor": ["fake"],
    "TreeSpec": ["torch.utils._pytree.tree_structure([1, 2])"],
    "Store": ["store"],
    "ProcessGroup": ["group"],
    "GradBucket": ["bucket"],
    "DistributedDataParallel": ["torch.nn.parallel.DistributedDataParallel(module, process_group=group)"],
    "DeviceMesh": ["mesh"],
    "Metadata": ["checkpoint"],
    "SavePlanner": ["save_planner"],
    "LoadPlanner": ["load_planner"],
    "SavePlan": ["save_planner.create_local_plan()"],
    "LoadPlan": ["load_planner.create_local_plan()"],
    "WriteItem": ["save_planner.create_local_plan().items[0]"],
    "ReadItem": ["load_planner.create_local_plan().items[0]"],
    "StorageWriter": ["torch.distributed.checkpoint.FileSystemWriter(folder)"],
    "StorageReader": ["torch.distributed.checkpoint.FileSystemReader(folder)"],
    "torch.autograd.profiler.profile": ["profile"],
    "EventList": ["profile.function_events"],
    "FunctionEvent": ["profile.function_events[0]"],
    "PackageExporter": ["exporter"],
    "PackageImporter": ["importer"],
}

# By a parameter's name, or its last word, or its first.
BY_NAME = {
    "input inp x t tensor self a data value val src output grad result loc flat logits weight bias query": TENSORS,
    "other y b mat2 target end scale probs rate concentration key": [*TENSORS[1:], "x"],
    "tensors inputs args sequences list outputs grads xs": ["[x, y]", "(x,)", "[x]", "(leaf,)", "[vector, vector]"],
    "kwargs": ["{}"],
    "index indices idx": ["positions", "0", "1", "[1, 0]"],
    "mask condition": ["flags"],
    "lengths": ["[2, 1]", "[2, 2]"],
    "dim axis dim0 rank level start offset": ["0", "1", "-1"],
    "dims dim1 axes": ["1", "(1, 0)", "(0,)"],
    "size shape sizes": ["(2, 3)", "2", "(3, 2)", "3"],
    "n k num count features channels steps step length len hint": ["2", "3", "1"],
    "p eps alpha lr momentum gamma factor ratio amount timeout interval": ["0.5", "2"],
    "mode enabled enable flag is use allow": ["False", "True"],
    "dtype": BY_CLASS["dtype"],
    "device devices": ["device_type", "torch.device(device_type, 0)", "0"],
    "fn f func function callable closure forward pattern": FUNCTIONS,
    "replacement": ["squash"],
    "hook callback handler": ["record", "first"],
    "module mod model root m modules": ["module", "layer", "graph_module", "scripted", "[layer]"],
    "gm": ["graph_module"],
    "graph g": ["graph", "scripted.graph"],
    "node nodes": ["node", "[node]"],
    "param parameter": ["parameter"],
    "params parameters": ["list(trained.parameters())"],
    "state_dict sd": ["state", '{"x": x}', "optimizer.state_dict()"],
    "optimizer optim": ["optimizer"],
    "dataset data_source datasets": ["dataset", "[dataset, dataset]"],
    "name key prefix qualname target attr msg": STRINGS,
    "path dir directory file filename f checkpoint_id": ["folder", "saved", 'os.path.join(folder, "new")', "stream"],
    "cls type class": BY_CLASS["type"],
    "op": ["torch.ops.aten.add.Tensor"],
    "expr e s symbol sym": ["symbol + 1", "symbol > 2", "symint"],
    "group pg process_group": ["group"],
    "world_size": ["1"],
    "store": ["store"],
    "tree pytree obj": ['{"a": x, "b": [1, 2]}', "x", "module"],
    "host host_name addr": ['"localhost"'],
    "port": ["0"],
}

ANYTHING = ["x", "2", '"name"', "[x, y]", "double", "True", "module", "0", "{}", "(2, 3)", "None", "0.5", "node", "int"]
ANYTHING += ["device_type", "folder"]
MISTAKES = ["None", '"invalid"', "-7", "[]", "vector"]

# A little work in each subject, which reaches much that has no test and no example.
WORK = {
    ("torch.fx",): """\
torch.fx.Interpreter(graph_module).run(x)
graph.lint(), str(graph), graph_module.print_readable(print_output=False), copy.deepcopy(graph_module)(x)
torch.fx.Transformer(pickle.loads(pickle.dumps(torch.fx.symbolic_trace(rectify)))).transform()""",
    ("torch.fx.experimental", "torch._subclasses"): """\
torch.fx.experimental.proxy_tensor.make_fx(rectify, tracing_mode="symbolic")(x)
bool(symint > 2), int(symint + 1), shape_env.produce_guards([symint], [source], ignore_static=False)""",
    ("torch.distributed.checkpoint",): """\
checkpoint, torch.distributed.checkpoint.load({"x": y}, checkpoint_id=folder, no_dist=True)""",
    ("torch.autograd.profiler", "torch.profiler"): """\
profile.key_averages().table(), profile.export_chrome_trace(os.path.join(folder, "trace.json"))""",
    ("torch.optim", "torch.autograd", "torch.nn.Module", "torch.nn.modules.module"): """\
optimizer.step(), scheduler.step(), optimizer.load_state_dict(optimizer.state_dict()), optimizer.zero_grad()
module.load_state_dict(state)""",
    ("torch._functorch", "torch.func", "torch._C._functorch"): """\
torch.func.vmap(double)(x), torch.func.grad(torch.sum)(x), torch.func.jvp(double, (x,), (y,))""",
    ("torch.serialization", "torch._utils", "torch.storage"): "torch.load(saved)",
    ("torch.jit",): "scripted(x), traced(x), torch.jit.save(scripted, stream), stream.seek(0), torch.jit.load(stream)",
    ("torch.utils.data",): "list(torch.utils.data.DataLoader(dataset, batch_size=2, shuffle=True))",
}


_BY_ONE_CLASS = {name: sources for names, sources in BY_CLASS.items() for name in names.split()}


def of_class(cls: type | str) -> list[str]:
    names = [cls] if isinstance(cls, str) else [f"{cls.__module__}.{cls.__name__}", cls.__name__]
    return next((_BY_ONE_CLASS[name] for name in names if name in _BY_ONE_CLASS), [])
