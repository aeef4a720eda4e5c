"""Parting a model's private reasoning from its reply."""


def split_thought(text: str) -> tuple[str, str]:
    """The reasoning and the reply. A template may have written the opening tag, and a cap may cut the closing one."""
    thought, closed, reply = text.rpartition("</think>")
    if closed or text.lstrip().startswith("<think>"):
        return (thought if closed else reply).strip().removeprefix("<think>").strip(), reply.strip() if closed else ""
    return "", text
