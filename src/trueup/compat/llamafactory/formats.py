"""`template`. Most of its names stand for a model's own format; these few belong to no model."""

import json
from typing import NamedTuple

from trueup.compat.keys import Keys
from trueup.compat.llamafactory.tables import OF_2023
from trueup.compat.plan import Plan
from trueup.errors import note


class Format(NamedTuple):
    """`{}` stands for the text, and `$` for the end-of-sequence token."""

    system: str
    user: str
    assistant: str
    default_system: str = ""


# The models that were tuned in these formats expect these very words.
INSTRUCTION = (
    "Below is an instruction that describes a task. "
    "Write a response that appropriately completes the request."
)
CHAT = (
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions."
)
FORMATS = {
    "default": Format("System: {}$\n", "Human: {}$\nAssistant:", "{}$\n"),
    "alpaca": Format(
        "{}", "### Instruction:\n{}\n\n### Response:\n", "{}$\n\n", f"{INSTRUCTION}\n\n"
    ),
    "vicuna": Format("{}", "USER: {} ASSISTANT:", "{}$", CHAT),
    "empty": Format("{}", "{}", "{}$"),
    "vanilla": Format("{}", "{}", "{}$"),
}
FORMATS_OF_2023 = FORMATS | {"default": Format("{}\n", "Human: {}\nAssistant: ", "{}$\n", CHAT)}


def add_template(plan: Plan) -> None:
    if template := named_format(plan.keys):
        plan.settings["chat_template"] = template
        return
    plan.spare_template = as_jinja(FORMATS["default"])
    if name := plan.keys["template"]:
        note(f"template {name}: the model's own chat template is used.")


def named_format(keys: Keys) -> str | None:
    form = (FORMATS_OF_2023 if keys.table is OF_2023 else FORMATS).get(keys["template"])
    return as_jinja(form) if form else None


def as_jinja(form: Format) -> str:
    def written(pattern: str, text: str = "m.content") -> str:
        parts = (
            json.dumps(pattern).replace("{}", f'" + {text} + "').replace("$", '" + eos_token + "')
        )
        return "{{ " + parts.removeprefix('"" + ').removesuffix(' + ""') + " }}"

    opening = written(form.system, json.dumps(form.default_system)) if form.default_system else ""
    return (
        f"{{% if messages[0].role != 'system' %}}{opening}{{% endif %}}"
        "{% for m in messages %}"
        f"{{% if m.role == 'system' %}}{written(form.system)}"
        f"{{% elif m.role == 'assistant' %}}{written(form.assistant)}"
        f"{{% else %}}{written(form.user)}{{% endif %}}"
        "{% endfor %}"
    )
