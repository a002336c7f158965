"""Every sentence of a report, in English and in Chinese."""

# ruff: noqa: RUF001
from __future__ import annotations

from collections.abc import Sequence

LANGUAGES = ("en", "zh")

PHRASES: dict[str, tuple[str, str]] = {
    # Headings
    "title": ("{api}: API consistency verdict", "{api} API 一致性验证结论"),
    "title_many": ("API consistency verdict for {count} APIs", "{count} 个 API 的一致性验证结论"),
    "environment": ("Verification environment", "验证环境"),
    "use": ("Usage scenario", "使用场景"),
    "description": ("API description", "API 功能说明"),
    "coverage": ("Community test coverage", "社区用例覆盖"),
    "adaptation": ("NPU adaptation analysis", "NPU 适配分析"),
    "verification": ("Functional verification", "功能验证"),
    "tests": ("Tests to add", "test 用例补齐"),
    "docs": ("Documentation and API changes", "资料 / API 补齐判定"),
    "conclusion": ("Conclusion", "结论"),
    "pr_source": ("Source of the change", "【合入来源】"),
    "pr_plan": ("Proposed change", "【修改方案】"),
    "pr_completeness": ("Test completeness", "测试用例完备性说明"),
    "pr_adaptation": ("NPU adaptation", "NPU 适配方案"),
    "pr_files": ("Changed files", "变更文件"),
    "pr_docs": ("Documentation changes", "【资料变更】"),
    "pr_interface": ("Interface changes", "【接口变更】"),
    "pr_verification": ("Functional verification", "【功能验证】"),
    "pr_checklist": ("Checklist", "【CheckList】"),
    "support": ("Vendor's documentation", "官方资料支持情况"),
    "results": ("Results", "结果"),
    # Names
    "absent": ("There is no such API in torch {torch}.", "torch {torch} 中没有该 API。"),
    "invalid": (
        "This is not an API's name. Give one such as torch.add.",
        "这不是 API 名称，请使用 torch.add 这样的名称。",
    ),
    "suggest": ("Did you mean {names}?", "是否想输入 {names}？"),
    "kind": ("{article} {kind} of {parent}.", "{parent} 的{kind}。"),
    "function": ("function", "函数"),
    "method": ("method", "方法"),
    "class": ("class", "类"),
    "module": ("module", "模块"),
    "attribute": ("attribute", "属性"),
    "called": ("It is called as {call}.", "调用形式：{call}。"),
    "value": ("Its value is {value}.", "取值为 {value}。"),
    "no_docstring": ("It has no docstring.", "该 API 没有 docstring。"),
    "used_in": ("A test uses it as {source} ({place}).", "用例中的用法：{source}（{place}）。"),
    # The environment
    "simulated": (
        "The device was SIMULATED: drynpu computed on the host's CPU. This is a dry run, not a result from a card.",
        "设备为模拟设备（SIMULATED）：由 drynpu 在主机 CPU 上计算。这是模拟运行，不是真实昇腾硬件上的结果。",
    ),
    "real": ("The device was a real card, not simulated.", "设备为真实昇腾硬件，非模拟。"),
    "mixed": (
        "Some devices were SIMULATED on the host's CPU. Their rows are dry runs, not results from a card.",
        "部分设备为模拟设备（SIMULATED），对应各行是模拟运行，不是真实昇腾硬件上的结果。",
    ),
    "simulated_chip": ("{chip} (simulated)", "{chip}（模拟）"),
    "stand_in": ("drynpu {version}", "drynpu {version}"),
    "device": ("Device", "设备"),
    "system": ("System", "操作系统"),
    # Coverage
    "suite": (
        "Searched {tests} tests in {files} files of {folder}.",
        "已检索 {folder} 的 {files} 个文件、{tests} 个用例。",
    ),
    "skipped_files": (
        "Files that could not be read and were skipped: {count} ({files}).",
        "无法读取而跳过的文件：{count} 个（{files}）。",
    ),
    "unknown": (
        "Coverage is unknown. To learn it, {note}.",
        "覆盖情况未知。请用 --tests 指定 PyTorch 源码的 test 目录（{clone}）。",
    ),
    "direct": ("Directly covered. Tests that assert on it: {count}.", "有直接用例：{count} 个用例对其做了断言。"),
    "indirect": (
        "Not directly covered: no test was found that asserts on it. Tests that may reach it on the way: {count}.",
        "无直接用例：未发现对其做断言的用例，仅有 {count} 处可能间接触及。",
    ),
    "none": ("Not covered: no test was found that reaches it.", "无覆盖：未发现触及该 API 的用例。"),
    "via": ("through {via}", "经由 {via}"),
    "confirmed": ("confirmed by a run", "已运行确认"),
    "asserted": ("an assertion fails when the API is broken", "该 API 被破坏时断言失败"),
    "not asserted": ("it passes with the API broken", "该 API 被破坏时仍然通过"),
    "not reached": ("a run did not reach the API", "运行时未调用该 API"),
    "not run": ("not run", "未运行"),
    "not observable": ("a run cannot observe this API", "运行时无法观测该 API"),
    # Support
    "supported": ("supported", "支持"),
    "unsupported": ("unsupported", "不支持"),
    "unlisted": ("unlisted", "未收录"),
    "listed": ("The vendor's docs list it in {page}: {chips}.", "官方资料 {page} 已收录：{chips}。"),
    "not_listed": (
        "The vendor's docs do not list it, which means unverified, not unsupported.",
        "官方资料未收录该 API（表示未验证，而非不支持）。",
    ),
    "dtypes": ("Dtypes on {chip}: {dtypes}.", "{chip} 支持的数据类型：{dtypes}。"),
    "restricted": ("Restriction: {restriction}", "限制：{restriction}"),
    "note_cpu-only": ("It is supported on the CPU only.", "只能在 CPU 上使用。"),
    "note_cpu-fallback": ("It may fall back to the CPU.", "有可能改由 CPU 计算。"),
    "note_inference-only": ("It is for inference, and not for training.", "只能用于推理，不能用于训练。"),
    "note_no-dtypes": ("It lacks the dtypes {terms}.", "缺少数据类型 {terms}。"),
    "note_only": ("{first} may only be {rest}.", "{first} 只能是 {rest}。"),
    "note_unsupported": ("It does not take {terms}.", "不接受 {terms}。"),
    "note_precision": ("Results may differ from other devices'{about}.", "结果可能与其他设备不同{about}。"),
    "note_speed": ("It can be slow{about}.", "可能较慢{about}。"),
    "note_setting": ("It depends on a setting{about}.", "取决于某项设置{about}。"),
    "note_range": ("Values are limited{about}.", "取值受限{about}。"),
    "note_shape": ("Shapes or ranks are limited{about}.", "形状或维数受限{about}。"),
    "note_other": ("The page has a further note{about}.", "资料中另有说明{about}。"),
    "note_about": (" (it names {terms})", "（涉及 {terms}）"),
    "other_release": (
        "Those pages are for torch {release}, and not for {torch}.",
        "该资料对应 torch {release}，而非 {torch}。",
    ),
    "npu_name": ("On the card it is called {name}.", "NPU 形式名称：{name}。"),
    "source": ("Support table: {source}.", "支持情况来源：{source}。"),
    # Runs
    "use_tensor": ("Its checks put tensors on the device.", "用例在设备上创建了 Tensor。"),
    "use_none": (
        "Its checks never touched the device, so it needs no adapting.",
        "用例未触及设备，与硬件无关，无需适配。",
    ),
    "use_unknown": (
        "No call of it was seen to work, so whether it uses the device is unknown.",
        "未观察到成功的调用，是否使用设备未知。",
    ),
    "passed": ("passed", "通过"),
    "failed": ("failed", "失败"),
    "skipped": ("skipped", "跳过"),
    "unavailable": ("not in this torch", "该版本无此 API"),
    "moved": ("run with the npu as the default device", "以 npu 为默认设备运行"),
    "cpu_passed": ("it passes on the CPU", "在 CPU 上通过"),
    "cpu_failed": ("it fails on the CPU too", "在 CPU 上同样失败"),
    "cpu_skipped": ("it does not run on the CPU", "无法在 CPU 上运行"),
    "left_out": (
        "Direct tests that were not run: {count} (see --max-tests).",
        "另有 {count} 个直接用例未运行（见 --max-tests）。",
    ),
    "no_checks": ("No check ran to its end.", "没有完整运行的用例。"),
    "cause_api": ("the API's own call differs", "该 API 自身的调用结果不同"),
    "cause_another": ("not the API's doing", "原因不在该 API"),
    "cause_unknown": ("the cause was not found in the API's calls", "未能在该 API 的调用中找到原因"),
    "flaky": ("it passes when it is run again", "重新运行时通过"),
    "alike": ("(Further tests that end in the same way: {count}.)", "（另有 {count} 个用例的结果与此相同。）"),
    "recorded": ("its calls, replayed", "回放其中的调用"),
    "set_aside": ("Set aside, {test}: {reason}", "未采用 {test}：{reason}"),
    "limit": ("A limit of the card, {name}: {says}", "硬件限制 {name}：{says}"),
    # What a verdict rests on
    "rests_on_device": (
        "Calls of the API with tensors on the npu that matched the CPU: {count}, from {sources}.",
        "Tensor 位于 npu 且结果与 CPU 一致的调用：{count} 次，来自{sources}。",
    ),
    "rests_on_processes": (
        "Calls without tensors that matched in a process with the device and one without: {count}, from {sources}.",
        "不含 Tensor、且在有设备与无设备的进程中结果一致的调用：{count} 次，来自{sources}。",
    ),
    "from_upstream": ("the suite's tests", "社区用例"),
    "from_bundled": ("the bundled checks", "内置用例"),
    "from_own": ("your test", "你的用例"),
    "from_examples": ("examples", "示例"),
    "from_tables": ("PyTorch's tables of samples", "PyTorch 的样例表"),
    "from_invented": ("invented calls", "自动构造的调用"),
    "notices": ("They notice a planted fault: {faults}.", "能发现人为植入的故障：{faults}。"),
    "fault_raises": ("an error", "抛出异常"),
    "fault_wrong": ("a wrong result", "结果错误"),
    "fault_nothing": ("doing nothing", "不执行任何操作"),
    "rests_on_difference": ("It repeats in new processes. {test}: {message}", "在新进程中可复现。{test}：{message}"),
    "tried": (
        "Tried: {watched} tests and the examples, which made {recorded} calls, and {invented} invented calls.",
        "已尝试：{watched} 个用例和 docstring 示例（共 {recorded} 次调用），以及 {invented} 个自动构造的调用。",
    ),
    "none_works": ("No invented call works on the CPU: {reason}", "自动构造的调用在 CPU 上均未成功：{reason}"),
    "give_test": (
        "Give a test that calls it with --test-file FILE.",
        "可用 --test-file FILE 提供一个调用该 API 的用例。",
    ),
    "give_suite": ("Or give PyTorch's tests with --tests DIR.", "也可用 --tests DIR 提供 PyTorch 的用例。"),
    # The contributor's own test
    "own_test": ("Your test {file}, on torch {torch}: {counts}.", "你的用例 {file}（torch {torch}）：{counts}。"),
    "own_never": ("It never calls the API.", "它没有调用该 API。"),
    "own_calls": ("Its calls of the API: {count}, without tensors.", "它调用该 API {count} 次，不含 Tensor。"),
    "own_on_device": (
        "Its calls of the API: {count}, with tensors on the npu.",
        "它调用该 API {count} 次，Tensor 位于 npu。",
    ),
    "own_off_device": (
        "Its calls of the API: {count}, but none with tensors on the npu.",
        "它调用该 API {count} 次，但没有一次的 Tensor 位于 npu。",
    ),
    "own_notices": ("It notices a planted fault: {faults}.", "它能发现人为植入的故障：{faults}。"),
    "own_blind": (
        "It does not notice when the API's result is wrong, or when the API does nothing.",
        "该 API 结果错误或不执行任何操作时，它都发现不了。",
    ),
    # Conclusions
    "consistent": ("Consistent: the API's own calls match the CPU's.", "一致：该 API 自身的调用结果与 CPU 相同。"),
    "inconsistent": (
        "Inconsistent: a call of the API differs on the npu.",
        "不一致：该 API 的某次调用在 npu 上结果不同。",
    ),
    "inconclusive": (
        "Inconclusive: a test failed, and no call of the API was seen to differ.",
        "无法判定：有用例失败，但未观察到该 API 自身的调用存在差异。",
    ),
    "unverified": (
        "Unverified: no call of the API could be compared with the CPU's.",
        "未验证：没有可与 CPU 比较的调用。",
    ),
    "dry_run": ("This is a dry run's result; confirm it on a card.", "以上为模拟运行的结果，请在真实硬件上确认。"),
    "reuse-upstream-test": ("Reuse the upstream test as it is (path 1.2).", "直接复用社区用例（1.2 类）。"),
    "adapt-upstream-test": ("Adapt the upstream test to the npu (path 1.1).", "将社区用例适配到 NPU（1.1 类）。"),
    "add-test": ("Add a test (path 1.3).", "自写用例补齐（1.3 类）。"),
    "add-docs": ("Add it to the vendor's docs.", "需要补齐资料。"),
    "fix-api": ("Fix the API on the npu.", "需要修复该 API 的 NPU 实现。"),
    "tests_unknown": (
        "Whether a test has to be added is unknown, as coverage is.",
        "覆盖情况未知，无法判定是否需要补齐用例。",
    ),
    "ready": ("Ready to submit: {files}.", "可直接提交的用例文件：{files}。"),
    "written": ("Written: {files}.", "已生成：{files}。"),
    "emit": ("--emit-test DIR writes it.", "可用 --emit-test DIR 生成。"),
    "skeleton": (
        "--emit-test DIR writes a test from the calls that were checked.",
        "可用 --emit-test DIR 根据已验证的调用生成用例。",
    ),
    "skeleton_written": (
        "A skeleton, which fails until it is filled in: {files}. Why: {reason}",
        "已生成骨架，补全前会失败：{files}。原因：{reason}",
    ),
    "docs_listed": ("No docs change: it is listed.", "无需补齐资料：已收录。"),
    "docs_private": (
        "No docs change: it is private, or undocumented in PyTorch.",
        "无需补齐资料：内部 API，或 PyTorch 未提供文档。",
    ),
    "docs_independent": ("No docs change: it is independent of the device.", "无需补齐资料：与设备无关。"),
    "api_same": ("No API change is needed.", "无需修改 API。"),
    "api_unknown": ("No need for an API change was shown.", "未发现需要修改 API 的依据。"),
    # The page and the pull request
    "filter": ("Filter by name", "按名称筛选"),
    "all": ("all", "全部"),
    "column_status": ("Name", "名称"),
    "column_coverage": ("Coverage", "用例覆盖"),
    "column_support": ("Support", "资料"),
    "column_device_use": ("Device use", "设备使用"),
    "column_verdict": ("Verdict", "结论"),
    "column_actions": ("Actions", "待办"),
    "issue": ("Issue: (add the link)", "问题单：（请填写链接）"),
    "no_files": ("None.", "不涉及。"),
    "item_card": ("The tests were run on a real card", "已在真实昇腾硬件上运行用例"),
    "item_comments": ("Comments and error messages are complete", "注释与错误日志完备"),
    "item_title": ("The title has its type label, such as test or docs", "PR 标题带有类型标签，如 test、docs"),
    "item_ci": ("CI passes", "CI 流水线通过"),
}


def restriction(kind: str, terms: Sequence[str], language: str = "en") -> str:
    def say(key: str, **fields: str) -> str:
        return PHRASES[f"note_{key}"][LANGUAGES.index(language)].format(terms=", ".join(terms), **fields)

    return say(kind, first="".join(terms[:1]), rest=", ".join(terms[1:]), about=say("about") if terms else "")
