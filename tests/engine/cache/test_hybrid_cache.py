"""Which recurrent states are saved, and which of them are given up first."""

from shoal.engine.cache.kinds import FULL, State
from tests.engine.scheduling.test_scheduler import add, make, step

STATE = 20


def hybrid(num_blocks=4000, **settings):
    return make(num_blocks, 300, groups=(FULL, State(STATE)), **settings)


def serve(scheduler, prompt, new_tokens=1):
    sequence = add(scheduler, prompt)
    while len(sequence.token_ids) < len(prompt) + new_tokens:
        step(scheduler)
    scheduler.remove(sequence)
    return sequence


def test_no_prefix_of_a_cached_conversation_recomputes_more_than_256_tokens():
    for shared in range(1, 1100, 61):
        scheduler = hybrid()
        tokens = serve(scheduler, range(700), new_tokens=400).token_ids
        assert shared - serve(scheduler, [*tokens[:shared], 9999]).ticket.cached_tokens <= 256


def test_a_long_reply_leaves_a_state_for_each_interval_and_one_at_its_end():
    scheduler = hybrid()
    serve(scheduler, [1], new_tokens=600)
    assert len(scheduler.cache.pool.bundles) == 3


def test_the_intervals_of_a_long_prompt_do_not_flush_a_conversation():
    scheduler = hybrid(num_blocks=1000)
    conversation = serve(scheduler, [5] * 50, new_tokens=20).token_ids
    serve(scheduler, range(100, 3100))  # its KV and all its intervals would overfill the pool
    assert serve(scheduler, [*conversation, 1]).ticket.cached_tokens == 68


def test_requests_that_arrive_together_recompute_their_prefix_once():
    scheduler = hybrid()
    sequences = [add(scheduler, [*range(400), *[1000 + i] * 30]) for i in range(5)]
    while any(sequence.num_computed < 430 for sequence in sequences):
        step(scheduler)
    assert [sequence.ticket.cached_tokens for sequence in sequences] == [0, 256, 400, 400, 400]


def test_waiting_prompts_count_their_states_and_running_ones_hold_one():
    scheduler = hybrid(prefix_caching=False)
    add(scheduler, range(7))
    assert scheduler.backlog() == 2 + STATE
    step(scheduler)
    assert (scheduler.backlog(), scheduler.cache.pool.num_free) == (0, 4000 - 2 - STATE)


def test_a_roll_back_recomputes_only_where_the_pool_had_no_room_for_a_state():
    for num_blocks, recomputed in (4000, 0), (3 + 2 * STATE, 2):
        scheduler = hybrid(num_blocks, prefix_caching=False)
        sequence = add(scheduler, [1, 2])
        sequence.extend_tentatively([3, 4, 5])
        scheduler.advance(scheduler.schedule())
        sequence.keep_tentative(2)
        assert sequence.num_uncomputed == recomputed


def test_a_hit_is_looked_up_again_after_its_owner_is_preempted():
    """As it leaves, the owner saves a later state in place of the one that was found."""
    scheduler = hybrid(policy="priority", max_running=1)
    owner = add(scheduler, [1], priority=1)
    while owner.num_computed < 6:
        step(scheduler)
    owner.extend_tentatively([8, 9])
    scheduler.advance(scheduler.schedule())
    owner.keep_tentative(2)
    owner.append(7)
    newcomer = add(scheduler, [*owner.token_ids[:4], 99])
    assert newcomer.expected_hit == 4
    assert step(scheduler) == {newcomer: 5}
