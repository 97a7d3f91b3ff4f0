#!/usr/bin/env python3
"""Brings everything outside kernels/ up to the new names of the kernel crates. Run it from a checkout's root.

It is idempotent, and ends with `cargo fmt --all` unless given --no-fmt. It also takes the three files under kernels/
that others changed meanwhile. Strings are left alone but for `{captures}`; so are comments, but for `code` in them.
Proto fields, serde's wire names and the keys of log lines keep their names. Lines starting "check:" want a look.
"""

import re
import subprocess
import sys
from pathlib import Path


def table(text: str) -> dict[str, str]:
    return dict(pair.split("=") for pair in text.split())


INSIDE = ["kernels/ir/src/blob.rs", "kernels/cpu/src/memory.rs", "kernels/cpu/src/weights.rs"]
# Renamed where the file (or the parent whose names it globs) imports them from a kernel crate, or qualifies them so.
TYPES = table("""Pick=SampleRequest Picked=SampledToken Shaping=LogitsProcessing Nudge=LogitAdjustment Feed=Ffn
    Mix=HyperPre Join=HyperPost StreamLinear=HyperLinear Carry=TokenShift Home=Placement Layout=BackendConfig
    MAX_NUDGED=MAX_ADJUSTED_LOGIT Wide=F32 Operand=Bf16 Watch=Watchdog""")
# Renamed after these qualifiers.
QUALIFIED = {
    "Op": table("Feed=Ffn Mix=HyperPre Join=HyperPost StreamLinear=HyperLinear Carry=TokenShift"),
    "Precision": table("Wide=F32 Operand=Bf16"),
    "Mlp": table("run=packed_layout"),
    "Token": table("Lane=Slot"),
    "Shaping": table("most=max_per_step"),
    "spillway_ir": TYPES,
    "spillway_kernels": table("survey=device_query watch=watchdog"),
    "watch": table("Watch=Watchdog"),
    "survey": table("census=list_devices"),
}
# These have no other meaning.
UNIQUE = table("""lendable_pages=elastic_pages borrow_pages=set_elastic_pages expert_pulls=expert_fetches
    most_nudges=max_adjustments imagined_gpu=hypothetical_gpu""")
# Fields and the variables named after them: in all of worker/src, and in files that import one of the types.
CONFIG = table("step_tokens=max_num_batched_tokens own_pages=fixed_pages layout=backend_config LAYOUT=BACKEND_CONFIG")
SAMPLING = table("""picks=sample_requests picked=sampled shaping=processing shapings=logits_processing nudge=adjustment
    nudges=adjustments lane=token_slot lanes=token_slots has_lanes=has_token_slots""")
# In worker/src/stages, variables that hold a proto message.
PROTO_RECEIVERS = {"step", "offer", "it", "sent"}
PATHS = [
    (r"\bspillway-backend\b", "spillway-ir"),
    (r"\bspillway_backend\b", "spillway_ir"),
    (r"kernels/backend\b", "kernels/ir"),
    (r"kernels/(src|tests|examples)/", r"kernels/select/\1/"),
    (r"kernels/gpu/device/formats\b", "kernels/gpu/csrc/quant"),
    (r"kernels/gpu/device/plan\.cu", "moe/expert_cache_plan.cu"),
    (r"kernels/gpu/device\b", "kernels/gpu/csrc"),
    (r"kernels/gpu/src/(source|codebook|abi)\.rs", r"kernels/gpu/src/compile/\1.rs"),
    (r"kernels/gpu/src/experts\b", "kernels/gpu/src/expert_cache"),
    (r"kernels are in `device/`", "kernels are in `csrc/`"),
    (r"\| `kernels/` \| The reference", "| `kernels/select/` | The reference"),
    (r'(spillway-kernels = \{ path = "kernels)"', r'\1/select"'),
    (r'(?m)^    "kernels",$', '    "kernels/select",'),
]
TOKEN = re.compile(r"""//[^\n]*|b?r(#*)".*?"\1|"(?:\\.|[^"\\])*"|'(?:\\.[^']*|[^'\\])'|\w+|::|\.\.=?|==|=>|\S""", re.S)
LOGS = {"trace", "debug", "info", "warn", "error", "event", "info_span", "debug_span"}


def proto_messages() -> dict[str, set[str]]:
    text = "".join(path.read_text() for path in Path("proto").rglob("*.proto"))
    bodies = re.findall(r"(?ms)^message (\w+) \{(.*?)^\}", re.sub(r"//.*|message \w+ \{\}", "", text))
    return {name: set(re.findall(r"(\w+) = \d+", body)) for name, body in bodies}


def own_imports(text: str) -> set[str]:
    uses = re.findall(r"\buse spillway_(?:backend|ir|kernels)::([^;]*);", text)
    return set(re.findall(r"\w+", " ".join(uses)))


def imports(path: Path, sources: dict[Path, str]) -> set[str]:
    found = own_imports(sources[path])
    if re.search(r"(?m)^use (super|crate)::\*;", sources[path]):
        folder = path.parent.parent if path.name == "mod.rs" else path.parent
        for parent in [folder / "mod.rs", folder.with_suffix(".rs"), folder / "lib.rs", folder / "main.rs"]:
            if parent in sources and parent != path:
                return found | imports(parent, sources)
    return found


def rust(path: Path, text: str, imported: set[str], protos: dict[str, set[str]]) -> str:
    where = path.as_posix()
    in_engine, uses_ir = where.startswith("worker/src/"), where.startswith(("worker/", "kernels/"))
    types = {old: new for old, new in TYPES.items() if old in imported}
    words = dict(UNIQUE)
    if in_engine or "Layout" in imported:
        words |= CONFIG
    elif uses_ir:
        words["step_tokens"] = CONFIG["step_tokens"]
    if in_engine or imported & {"Pick", "Picked", "Shaping", "Nudge"}:
        words |= SAMPLING
    if imported & {"Pick", "Picked", "Shaping"}:
        words["pick"] = "sample_request"
    if "Home" in imported and not where.startswith("kernels/"):
        words |= table("home=placement")
    # A struct with a `home` of its own, such as a user's folder.
    other_home = re.search(r"\bhome: (Option<)?&?(Path|String|str|OsString)", text)
    if other_home and "Home" in imported:
        print(f"check: {where} has two kinds of `home`")
    if "Home" in imported and re.search(r"\b(struct|enum) Placement\b", text):
        if where.endswith("cpu/src/weights.rs"):
            text = re.sub(r"\bPlacement\b", "WeightOffsets", text)
        else:
            print(f"check: {where} defines its own Placement")
    text = re.sub(r"\bmlp\.run\(\)", "mlp.packed_layout()", text)
    text = re.sub(r"\bprogram\.carried\(\)", "program.token_shift_width()", text)

    tokens = list(TOKEN.finditer(text))
    code = [token for token in tokens if not token[0].startswith("//")]
    at = lambda index: code[index][0] if 0 <= index < len(code) else ""
    present, edits, clashes = {token[0] for token in code}, [], set()
    # For each open bracket: the bracket, the word before it, and the start of its item.
    stack: list[tuple[str, str, int]] = []
    in_use = False
    for index, token in enumerate(code):
        word, before, after = token[0], at(index - 1), at(index + 1)
        if word == "use":
            in_use = at(index + 1) in ("spillway_kernels", "spillway_ir")
        elif word == ";":
            in_use = False
        if word in "([{":
            stack.append((word, at(index - 2) + "!" if before == "!" else before, index))
            continue
        if word in ")]}":
            stack.pop()
            continue
        if word.startswith('"'):
            captured = lambda found: words.get(found[0], found[0])
            if stack and stack[-1][1].endswith("!"):
                edits.append((token.span(), re.sub(r"(?<=(?<!\{)\{)\w+(?=[:}])", captured, word)))
            continue
        bracket, owner, opened = stack[-1] if stack else ("", "", 0)
        is_field = bracket == "{" and before in ("{", ",") and after in (":", ",", "}") and owner[:1].isupper()
        is_declared = bracket == "{" and at(opened - 2) == "struct" and after == ":"
        receiver = at(index - 2) if before == "." else None

        # The new name of the variable, and that of the field.
        variable = field = words.get(word, word)
        if before == "::":
            qualifier = at(index - 2)
            variable = field = QUALIFIED.get(qualifier, {}).get(word, field)
            if qualifier == "watch" and "watch" not in imported and at(index - 4) != "spillway_kernels":
                continue
        elif word in types and before != ".":
            variable = field = types[word]
        elif word in ("survey", "watch") and word in imported and (in_use or after == "::" and word == "survey"):
            variable = field = QUALIFIED["spillway_kernels"][word]
        elif word == "census" and in_use:
            variable = field = "list_devices"
        elif word == "home" and uses_ir and not other_home and (receiver or is_field and owner == "Matrix"):
            field = "placement"
        elif word == "pick" and is_field and owner == "Shaping":
            field = "sample_request"
        elif word == "pulled_bytes" and "Stats" in imported:
            if is_field and owner == "Stats" or receiver in ("stats", "seen"):
                field = "fetched_bytes"
        elif word == "bus" and in_engine:
            if receiver in ("own", "bandwidths") or is_field and owner == "Bandwidths" and owner in imported:
                field = "pcie"
        if is_field and word in protos.get(owner, ()) and owner not in imported:
            field = word
        if receiver in PROTO_RECEIVERS and "/stages/" in where and any(word in fields for fields in protos.values()):
            field = word

        new = field if receiver or is_field or is_declared else variable
        if is_field and after != ":" and field != variable:
            new = f"{field}: {variable}"
        if bracket == "(" and owner[:-1] in LOGS and before in ("(", ",") and variable != word:
            new = {"=": word, ",": f"{word} = {variable}"}.get(after, new)
        if new == word:
            continue
        if is_declared:
            head = text[text.rfind("\n\n", 0, code[opened].start()) : code[opened].start()]
            if re.search(r"Serialize|Deserialize|\bArgs\b|Parser", head):
                print(f"check: {where}: `{word}` is a field of a serde or clap struct, and is now `{new}`")
                start = code[index - 1].start() if before == "pub" else token.start()
                edits.append(((start, start), f'#[serde(rename = "{word}")] ' if "erialize" in head else ""))
        if not receiver and variable != word and variable in present and not (word in TYPES and before == "::"):
            clashes.add(f"{word} -> {variable}")
        edits.append((token.span(), new))
    for token in tokens:
        if token[0].startswith("//"):
            known = lambda found: (types | words).get(found[0], found[0])
            edits.append((token.span(), re.sub(r"`[\w:]+`", lambda it: re.sub(r"\w+", known, it[0]), token[0])))
    for (start, end), new in sorted(edits, reverse=True):
        text = text[:start] + new + text[end:]
    if clashes:
        print(f"check: {where} already has the new name: {', '.join(sorted(clashes))}")
    return text


def main() -> None:
    listed = subprocess.check_output(["git", "ls-files", "-co", "--exclude-standard", "-z"], text=True).split("\0")
    sources = {}
    for name in listed:
        path = Path(name)
        if path.is_file() and not path.is_symlink() and (not name.startswith("kernels/") or name in INSIDE):
            try:
                sources[path] = path.read_bytes().decode()
            except UnicodeDecodeError:
                pass
    protos, changed = proto_messages(), 0
    for path, old in sources.items():
        text = old
        for pattern, new in PATHS:
            text = re.sub(pattern, new, text)
        if path.name == "Cargo.toml" and text != old:
            in_order = lambda found: "".join(sorted(found[0].splitlines(keepends=True)))
            text = re.sub(r"(?m)(^spillway-\w+(\.workspace| = \{).*\n)+", in_order, text)
        if path.suffix == ".rs" and path.parts[0] in ("worker", "src", "kernels"):
            text = rust(path, text, imports(path, sources), protos)
        if text != old:
            path.write_bytes(text.encode())
            changed += 1
    print(f"changed {changed} files")
    if "--no-fmt" not in sys.argv:
        subprocess.run(["cargo", "fmt", "--all"], check=True)


main()
