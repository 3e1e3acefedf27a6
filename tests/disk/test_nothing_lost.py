"""What memory could reuse, the disk can. Whatever is lost or deleted, the caller is told."""

import errno
import random
import shutil
import sqlite3
import time

import pytest
import support
from disk_support import (
    after_restart,
    files,
    flushed_and_killed,
    new_pool,
    reused,
    settle,
    size_of,
    store,
    text,
    turn,
)

from kvcache.cli.main import main
from kvcache.disk import backlog, index, writer

HEADER, THINK = [1, 2, 3], [4, 5]
every_kind = pytest.mark.parametrize("shape", ["global", "sliding", "recurrent", "everything"])


class Chat:
    """Its template drops all reasoning when the user speaks."""

    def __init__(self, parts):
        self.parts = list(parts)

    def prompt(self, said, by_user):
        parts = [part for part in self.parts if not (by_user and part[:2] == THINK)]
        return [*parts, said + HEADER]

    def ask(self, pool, said, by_user, thought, answer):
        parts = self.prompt(said, by_user)
        turn(pool, joined(parts) + THINK, thought + answer, checked=False)
        self.parts = [*parts, THINK + thought, answer]

    def next_prompts(self):
        """A tool's result, the user's next turn, and the last prompt again."""
        prompts = [joined(self.prompt([9] * 5, by_user)) for by_user in (False, True)]
        return [*prompts, joined(self.parts[:-2]) + THINK]


def joined(parts):
    return [token for part in parts for token in part]


def converse(pool, seed):
    """Returns the chats, and every state that one has been in."""
    rng, chats, past = random.Random(seed), [Chat([text(seed, 90)])], []

    def words(most):
        return text(rng.randrange(2**32), rng.randrange(1, most))

    for _ in range(10):
        chat, draw = rng.choice(chats), rng.random()
        if draw < 0.15:  # Another conversation on the same system prompt.
            chats.append(chat := Chat(chat.parts[:1]))
        elif draw < 0.3:  # A sub-agent that starts from all that was said.
            chats.append(chat := Chat(chat.parts))
        said, by_user = words(120), len(chat.parts) == 1 or rng.random() < 0.4
        if draw > 0.8:  # A sibling whose prompt differs only in its last tokens.
            chats.append(Chat(chat.parts))
            chats[-1].ask(pool, said[:-2] + words(4), by_user, words(150), words(60))
        chat.ask(pool, said, by_user, words(150), words(60))
        past += [Chat(each.parts) for each in (chat, chats[-1])]
    return chats, past


@pytest.mark.sweep
@every_kind
@pytest.mark.parametrize("seed", range(3))
def test_what_memory_could_reuse_before_an_orderly_exit_the_disk_can_after(tmp_path, shape, seed):
    with new_pool(
        tmp_path, shape, max_bytes=2**19 * (1 + 2 * (shape == "everything")) if seed == 2 else 2**23
    ) as pool:
        past, rng = converse(pool, seed)[1], random.Random(seed)
        prompts = [prompt for chat in past for prompt in chat.next_prompts()]
        prompts += [[*prompt[: rng.randrange(len(prompt))], 9, 9] for prompt in prompts]
        before = [pool.lookup(prompt, disk=False).n_reused for prompt in prompts]
    with new_pool(tmp_path, shape, max_bytes=2**23) as pool:
        after = [pool.lookup(prompt).n_reused for prompt in prompts]
        assert [(a, b) for a, b in zip(before, after, strict=True) if a > b] == []
        for prompt, n_reused in list(zip(prompts, before, strict=True))[::17]:
            assert reused(pool, prompt[:-1]) >= n_reused
    assert sum(before) > sum(map(len, prompts)) / 3


@pytest.mark.parametrize("shape", ["global", "sliding"])
@pytest.mark.parametrize("lengths", [(3, 300), (300, 3), (1, 10)])
def test_an_exit_keeps_a_reply_that_ends_in_its_prompts_last_block(tmp_path, shape, lengths):
    prompt, replies = text(0, 674), [text(seed, n) for seed, n in enumerate(lengths, 1)]
    with new_pool(tmp_path, shape) as pool:
        for reply in replies:
            turn(pool, prompt, reply)
    kept = [after_restart(tmp_path, prompt + reply, shape) for reply in replies]
    assert kept == [674 + n for n in lengths]


@every_kind
def test_a_flush_keeps_both_of_two_prompts_that_differ_in_their_last_tokens(tmp_path, shape):
    first = text(0, 300)
    pairs = [(first, text(1, 900)), (first[:-4] + text(2, 20), text(3, 900))]
    with flushed_and_killed(tmp_path, shape) as pool:
        for prompt, reply in pairs:
            turn(pool, prompt, reply, checked=False)
    assert [after_restart(tmp_path, a + b, shape) for a, b in pairs] == [1200, 1216]


@pytest.mark.sweep
@every_kind
@pytest.mark.parametrize("n_turns", [1, 2])
@pytest.mark.parametrize("calls_rewritten", [False, True])
def test_a_flush_keeps_where_a_tool_loop_began(tmp_path, shape, n_turns, calls_rewritten):
    chat = Chat([text(0, 100)])
    with flushed_and_killed(tmp_path, shape) as pool:
        for n in range(4 * n_turns):
            chat.ask(pool, text(10 + n, 60), n % 4 == 0, text(30 + n, 80), text(50 + n, 40))
            chat.parts[-1][0] += calls_rewritten
        prompt = chat.next_prompts()[1]
        before = pool.lookup(prompt, disk=False).n_reused
    assert after_restart(tmp_path, prompt, shape) == before >= 163 + 412 * (n_turns - 1) - 8


def test_a_flush_writes_any_number_of_releases_and_a_lookup_costs_no_more_for_them(tmp_path):
    def steps_to_look_up():
        steps = []
        pool.lookup([7, 7, 7])
        pool._disk.prefetcher._folder.connection._db.set_progress_handler(
            lambda: steps.append(1), 10
        )
        assert pool.lookup([7, 7, 7]).n_from_disk == 2
        return len(steps)

    with new_pool(tmp_path, n_layers=1) as pool:
        costs = []
        for numbers in range(9), range(9, 1200):
            with pool._block_pool.lock:  # They come quicker than the writer.
                for n in numbers:
                    pool.release(support.feed(pool.open()[0], [0, 0]), [n, n])
            assert pool.flush()
            pool.clear(disk=False)
            costs.append(steps_to_look_up())
    assert len(files(tmp_path)) == 1200 and costs[0] == pytest.approx(costs[1], abs=2)


def test_a_flush_tells_of_prompts_that_were_evicted_too_soon(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(backlog, "RESCUE_BYTES", 0)
    monkeypatch.setattr(writer, "WAY_SECONDS", 0)
    with new_pool(tmp_path, max_bytes=2**18) as pool:
        with pool._block_pool.lock:
            for seed in range(3):
                turn(pool, text(seed, 600), checked=False)
        assert [pool.flush(), pool.flush()] == [False, True] and "evicted before" in caplog.text


def test_a_long_prompt_is_written_soon_after_it_goes_idle(tmp_path, monkeypatch):
    assert writer.SOON_SECONDS <= 5
    monkeypatch.setattr(writer, "SOON_SECONDS", 0.01)
    monkeypatch.setattr(writer, "_WORTHWHILE", 1000)  # As with a real model's large state.
    with new_pool(tmp_path, "recurrent") as pool:
        for n in 300, 4200:
            turn(pool, text(n, n), [1, 2], checked=False)
        time.sleep(0.01)
        settle(pool)
        assert [after_restart(tmp_path, text(n, n), "recurrent") for n in (300, 4200)] == [0, 4192]


@pytest.mark.parametrize("by", ["a pool", "a new pool", "the command"])
def test_a_full_disk_can_be_cleared(tmp_path, monkeypatch, by):
    store(tmp_path, text(0, 700), weights="another")
    store(tmp_path, text(0, 700))
    pool, changing = new_pool(tmp_path), index.Index.changing
    assert pool.flush()

    def while_there_is_room(self):
        if len(list(tmp_path.glob("*/*.safetensors"))) == 6:
            error = sqlite3.OperationalError("database or disk is full")
            error.sqlite_errorcode = sqlite3.SQLITE_FULL
            raise error
        return changing(self)

    monkeypatch.setattr(index.Index, "changing", while_there_is_room)
    with pool, new_pool(tmp_path) as new:
        if by == "the command":
            assert main(["disk", str(tmp_path), "--clear", "--model", "tiny"]) == 0
        else:
            assert (pool if by == "a pool" else new).clear()
    assert len(files(tmp_path)) == 3 and after_restart(tmp_path, text(0, 700)) == 0


def test_a_clear_that_the_disk_refuses_says_so(tmp_path, monkeypatch, caplog):
    def refuse(path):
        raise OSError(errno.EROFS, "Read-only file system")

    store(tmp_path, text(0, 100))
    with new_pool(tmp_path) as pool, monkeypatch.context() as patch:
        patch.setattr("os.unlink", refuse)
        assert not pool.clear() and "Read-only" in caplog.text


def test_a_folder_that_is_deleted_keeps_the_size_that_an_earlier_run_gave_it(tmp_path):
    root = tmp_path / "cache"
    store(root, text(0, 10), disk_bytes=400_000)
    with new_pool(root) as pool:
        assert pool.flush()
        shutil.rmtree(root)
        for seed in range(5):
            turn(pool, text(seed, 1024), checked=False)
    assert 250_000 < size_of(root) <= 400_000


@every_kind
def test_clearing_only_memory_first_writes_what_is_owed(tmp_path, shape):
    tokens = text(0, 400)
    with new_pool(tmp_path, shape) as pool:
        for name in "ab":
            turn(pool, tokens[:300], tokens[300:], namespace=name)
        assert pool.clear("a", disk=False)
        found = [pool.lookup([*tokens, 0], namespace=name) for name in "ab"]
        assert [(each.n_reused, each.n_from_disk) for each in found] == [(400, 400), (400, 0)]
        assert pool.clear(disk=False) and not pool.stats()["cached_bytes"]
        assert reused(pool, tokens, "b") == 400


def test_what_serves_only_an_edit_displaces_no_conversation_at_the_exit(tmp_path):
    older, newer = text(0, 512), text(1, 1000)
    store(tmp_path, older, disk_bytes=470_000)
    with new_pool(tmp_path, "sliding") as pool:
        turn(pool, newer)
    assert after_restart(tmp_path, older) == 512
    assert after_restart(tmp_path, newer, "sliding") == 1000
    assert pool.stats()["disk_written_bytes"] < 3 * 1000 * 128
