"""Agents' sessions, replayed over each protocol: the tokens computed, beside a perfect cache's.

scripts/run_agents.py records the sessions and says where the templates come from. Each reply goes
back as its protocol's SDK gave it. This counts tokens, so any machine gives the same figures.
"""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "scripts"))

from chat_models import FAMILIES, Puppeteer
from local_server import server_thread
from sdk_chats import PROTOCOLS, Conversation
from sessions import Session, for_family, perfect, save_replaying_model

BOUND = 1.05


def replay(session: Session, chat: Conversation, puppeteer: Puppeteer, family: str) -> list[int]:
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
    return computed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("templates", type=Path)
    parser.add_argument("sessions", type=Path, nargs="+")
    parser.add_argument("--families", nargs="+", default=["qwen", "gemma", "glm", "gpt_oss"])
    args, worst = parser.parse_args(), 0.0
    print("template, session, protocol: computed / perfect; the same after the first request")
    for family in args.families:
        hybrid = FAMILIES[family].architecture == "lfm2"
        with tempfile.TemporaryDirectory() as folder:
            model = save_replaying_model(Path(folder), family, args.templates)
            with server_thread("--model", model) as server:
                puppeteer = Puppeteer(server.engine, model, family)
                for path in args.sessions:
                    needs = perfect(session := Session.load(path), model, family)
                    least = [need.n_new for need in needs]
                    for protocol, kind in PROTOCOLS.items():
                        salt = f"{path} {protocol}"
                        chat = kind(server.port, session.system, session.tools, cache_salt=salt)
                        computed = replay(session, chat, puppeteer, family)
                        pairs = zip(computed, needs, strict=True)
                        aside = sum(n - need.n_new for n, need in pairs if need.branches and hybrid)
                        ratio = (sum(computed) - aside) / sum(least)
                        later = (sum(computed[1:]) - aside) / sum(least[1:])
                        worst = max(worst, ratio, later)
                        print(
                            f"{family}, {path.stem}, {protocol}: {sum(computed):,} / {sum(least):,}"
                            f" = {ratio:.3f}; {later:.3f}"
                            + f", leaving aside {aside:,} at first visits to a branch"
                            * hybrid,
                            flush=True,
                        )
    print(f"The worst is {worst:.3f}, and the bound {BOUND}.")
    sys.exit(worst > BOUND)


if __name__ == "__main__":
    main()
