"""How a new prompt relates to the stored conversations, as far as its tokens tell.

Chat templates drop a model's reasoning once the user speaks again. The prompt then leaves its own
stored sequence where the last turn's first reply began, and repeats what the model said last:

    stored    system  user  <think> ...  call  result  <think> ...  answer
    prompt    system  user  call  result  answer  user
                           ^ the turn

That sequence will not be continued, and the same will happen at the next turn. A prompt that
leaves a conversation anywhere else past its first reply, and not where a reply ended, is an edit,
and what it left only serves to undo that. All this only steers eviction and the time at which
the disk is written, so a mistake can cost reuse but never gives a wrong row.

Endings outlive their rows. A conversation that is computed again would otherwise seem to open with
its whole history, and every later turn of it would look like the end of a system prompt.
"""

from collections.abc import Iterator
from itertools import takewhile

from ..spec.recurrence import NEAR
from ..spec.retention import BLOCK_TOKENS, n_blocks
from .hits import Hit
from .prefixes import PrefixIndex
from .priority import Priority
from .rows import Ending, Landmarks
from .tree import WIDTH, Key, Node, branches_on, starts_on, tail

_QUOTED = 16
_UNQUOTED = 4  # A reply's very last tokens, which a template may write otherwise.
_MOST_ENDINGS = 256
_MOST_FORKS = 8  # Below a system prompt hang all conversations, and none is the prompt's own.


def follow(index: PrefixIndex, hit: Hit, text: bytes) -> Landmarks:
    """The landmarks of a prompt. A stored sequence that it rewrites loses its priority."""
    line, matched = _without_guesses(hit, text)
    landmarks, left = _in_its_conversation(index, hit, text)
    if left and (last := landmarks.follows):
        index.rewrites |= abs(matched - last.turn) <= NEAR
    if left:
        _supersede(
            index, left, matched, Priority.SUPERSEDED if landmarks.follows else Priority.MIDDLE
        )
    starts = starts_on(line, text)
    if landmarks.branch < landmarks.opening - NEAR or landmarks.opening == landmarks.prompt_end:
        starts.append(landmarks.branch)
    return landmarks._replace(common=_foremost(starts))


def last_turn(index: PrefixIndex, hit: Hit, text: bytes) -> Ending | None:
    """That of the stored sequence whose next turn this prompt is. This changes nothing."""
    return _in_its_conversation(index, hit, text)[0].follows


def record(
    index: PrefixIndex, line: list[Node], text: bytes, landmarks: Landmarks, shared: bool
) -> Landmarks:
    """Leave on a stored sequence what later prompts need to know. Returns its landmarks now."""
    end = len(text) // WIDTH
    if ending := _ending(text, landmarks):
        line[-1].ending = ending
        _remember(index, line[0].key, text, ending)
    new = [n for n in branches_on(line) if landmarks.reused <= n < landmarks.opening - NEAR]
    known = starts_on(line, text)
    common = _foremost([*known, *new, *(n for n in landmarks.common if n <= end)])
    common += (end,) if shared and end not in common else ()
    for offset in set(common).difference(known):
        line[offset // BLOCK_TOKENS].starts += (tail(text, offset),)
    return landmarks._replace(common=common)


def _foremost(starts: list[int]) -> tuple[int, ...]:
    """Each start costs a window or a checkpoint, so a conversation upholds only a few."""
    apart = [0]
    for offset in sorted(starts):
        if offset - apart[-1] > NEAR:
            apart.append(offset)
    return (*apart[1:3], *apart[3:][-1:])


def _without_guesses(hit: Hit, text: bytes) -> tuple[list[Node], int]:
    """A prompt's line and its matched tokens, as they would be if nothing had been guessed."""
    if not hit.line[-1].guess:
        return hit.line, hit.n_matched
    line = [*takewhile(lambda node: not node.guess, hit.line)]
    first = (len(line) - 1) * BLOCK_TOKENS
    shared, node = line[-1].closest(text[first * WIDTH : -WIDTH], lambda child: not child.guess)
    return [*line, *filter(None, [node])], first + shared


def _in_its_conversation(
    index: PrefixIndex, hit: Hit, text: bytes
) -> tuple[Landmarks, Node | None]:
    """With the last node of the stored sequence that the prompt rewrites or edits, if any."""
    (line, matched), prompt_end = _without_guesses(hit, text), len(text) // WIDTH
    left = [
        (node, ending)
        for node, ending in _endings_below(line[matched // BLOCK_TOKENS], tail(text, matched))
        if ending.opening - NEAR <= matched < ending.offset - _QUOTED - _UNQUOTED
    ]
    again = matched == prompt_end - 1
    # One that parts near an opening has no reply in common, and may be another conversation.
    openings = [ending.opening for _, ending in left if again or ending.opening + NEAR < matched]
    opening = min([prompt_end, *openings])
    branch = matched if hit.differs else 0
    landmarks = Landmarks(hit.n_tokens, branch, prompt_end, opening, turn=prompt_end)
    for node, last in left:
        if _quotes(last, text, matched):
            # A template that only rewrites a tool call will drop the turn's reasoning later.
            turn = last.turn if matched > last.prompt_end + NEAR else prompt_end
            opening = min(opening, last.opening)
            return landmarks._replace(opening=opening, turn=turn, follows=last), node
    for ending in (node.ending for node in line[:-3:-1]):
        if ending and ending.offset - _UNQUOTED <= matched <= ending.offset + NEAR:
            return landmarks._replace(
                opening=ending.opening, turn=ending.turn, follows=ending
            ), None
    if ending := _recalled(index, line[0].key, text):
        landmarks = landmarks._replace(opening=min(opening, ending.opening))
        if ending.last_words == _words_before(ending.offset, text):
            return landmarks._replace(turn=ending.turn), None
    if left and again:  # The same prompt as before.
        landmarks = landmarks._replace(turn=min(left[0][1].turn, prompt_end))
    edits = len(left) == 1 and matched > opening + NEAR  # It has a reply in common.
    return landmarks, left[0][0] if edits else None


def _ending(text: bytes, landmarks: Landmarks) -> Ending | None:
    """For a sequence that has both a prompt and a reply."""
    end = len(text) // WIDTH
    if not 0 < landmarks.prompt_end < end:
        return None
    words = _words_before(end, text) if end - _UNQUOTED - _QUOTED >= landmarks.prompt_end else b""
    return Ending(end, landmarks.prompt_end, landmarks.opening, landmarks.turn, words)


def _words_before(offset: int, text: bytes) -> bytes:
    stop = max(offset - _UNQUOTED, 0)
    return text[max(stop - _QUOTED, 0) * WIDTH : stop * WIDTH]


def _quotes(ending: Ending, text: bytes, start: int) -> bool:
    return bool(ending.last_words) and text.find(ending.last_words, start * WIDTH) >= 0


def _remember(index: PrefixIndex, key: Key, text: bytes, ending: Ending) -> None:
    if ending.last_words and (first_words := _words_before(ending.opening, text)):
        index.endings.pop((key, first_words), None)
        if len(index.endings) >= _MOST_ENDINGS:
            del index.endings[next(iter(index.endings))]
        index.endings[key, first_words] = ending


def _recalled(index: PrefixIndex, key: Key, text: bytes) -> Ending | None:
    """The last ending of a conversation whose first prompt and last reply this prompt repeats."""
    for (tree, first_words), ending in reversed(index.endings.items()):
        opens_alike = tree == key and first_words == _words_before(ending.opening, text)
        if opens_alike and _quotes(ending, text, ending.opening - _UNQUOTED):
            return ending
    return None


def _endings_below(parent: Node, start: bytes) -> Iterator[tuple[Node, Ending]]:
    place = parent.place_of(start)
    pending = [
        n for n in parent.children[place : place + _MOST_FORKS] if n.tokens.startswith(start)
    ]
    n_forks = 0
    while pending and n_forks < _MOST_FORKS:
        if (node := pending.pop()).superseded:
            continue
        if node.ending and all(child.guess for child in node.children):
            yield node, node.ending
        n_forks += len(node.children) != 1
        pending += node.children[:_MOST_FORKS]


def _supersede(index: PrefixIndex, node: Node, matched: int, priority: Priority) -> None:
    """From a sequence's last node back to offset `matched`, as far as no other needs them."""
    assert node.ending is not None
    for _ in range(n_blocks(node.ending.offset) - matched // BLOCK_TOKENS):
        if node.parent is None or not all(child.superseded for child in node.children):
            break
        index.supersede(node, priority)
        node = node.parent
