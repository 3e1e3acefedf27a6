"""Agents' sessions, replayed over each protocol: the tokens computed, beside a perfect cache's.

scripts/run_agents.py records the sessions and says where the templates come from. Each reply goes
back as its protocol's SDK gave it. This counts tokens, so any machine gives the same figures.
"""

import argparse
import itertools
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "scripts"))

from chat_models import FAMILIES, Puppeteer, scripts_as_drafts
from local_server import pause, server_thread
from sdk_chats import PROTOCOLS, Conversation
from sessions import Need, Session, for_family, perfect, save_replaying_model

MOST_RATIO = 1.05
MOST_BEYOND = 16


def replay(
    session: Session, chat: Conversation, puppeteer: Puppeteer, family: str, wait: Callable
) -> list[int]:
    """How many tokens each request computes."""
    computed, ids = [], []
    for results, said, reply in session.steps:
        for call_id, text in zip(ids, results, strict=True):
            chat.report(call_id, text)
        for text in said:
            chat.say(text)
        puppeteer.script = [for_family(reply, family)]
        answer = chat.ask(stream=True)
        computed.append(answer.n_prompt - answer.n_cached)
        ids = answer.call_ids
        wait()
    return computed


def beside_perfect(computed: list[int], needs: list[Need], hybrid: bool) -> tuple[bool, str]:
    least, pairs = [need.n_new for need in needs], zip(computed, needs, strict=True)
    aside = sum(n - need.n_new for n, need in pairs if need.branches and hybrid)
    ratio, later = ((sum(computed[i:]) - aside) / sum(least[i:]) for i in (0, 1))
    text = f"{sum(computed):,} / {sum(least):,} = {ratio:.3f}; {later:.3f} after the first request"
    text += f"; leaving aside {aside:,} at first visits to a branch" * hybrid
    return max(ratio, later) <= MOST_RATIO, text


def after_pauses(computed: list[int], needs: list[Need], hybrid: bool) -> tuple[bool, str]:
    turns = [(n, need) for n, need in zip(computed[1:], needs[1:], strict=True) if need.n_said]
    text = "; ".join(
        f"{n:,} for {need.n_said:,} new tokens, where a perfect cache computes {need.n_new:,}"
        for n, need in turns
    )
    text += f"; all later requests {sum(computed[1:]):,} / {sum(n.n_new for n in needs[1:]):,}"
    return all(n <= need.n_said + MOST_BEYOND for n, need in turns), text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("templates", type=Path)
    add("sessions", type=Path, nargs="+")
    add("--families", nargs="+", choices=FAMILIES, default=["qwen", "gemma", "glm", "gpt_oss"])
    add("--protocols", nargs="+", choices=PROTOCOLS, default=list(PROTOCOLS))
    add("--ahead", action="store_true", help="pause after each reply, and count each user's turn")
    args, n_missed = parser.parse_args(), 0
    judge, flags = (after_pauses, []) if args.ahead else (beside_perfect, ["--no-compute-ahead"])
    for family in args.families:
        hybrid = FAMILIES[family].architecture == "lfm2"
        with tempfile.TemporaryDirectory() as folder, scripts_as_drafts():
            model = save_replaying_model(Path(folder), family, args.templates)
            with server_thread("--model", model, *flags) as server:
                puppeteer, wait = Puppeteer(server.engine, model, family), partial(pause, server)
                for path, protocol in itertools.product(args.sessions, args.protocols):
                    session, name = Session.load(path), f"{family}, {path.stem}, {protocol}"
                    kind = PROTOCOLS[protocol]
                    chat = kind(server.port, session.system, session.tools, cache_salt=name)
                    computed = replay(session, chat, puppeteer, family, wait)
                    holds, text = judge(computed, perfect(session, model, family), hybrid)
                    n_missed += not holds
                    print(f"{name}: {text}{'' if holds else '. MISSED'}", flush=True)
    sys.exit(f"{n_missed} missed the bound." if n_missed else 0)


if __name__ == "__main__":
    main()
