import zoo
from plain import stages, tokens

from stepline.config import Config
from stepline.runtime import Request, Runtime


def test_a_runtime_that_keeps_order_lets_no_short_query_overtake_a_long_one():
    chain = [(zoo.Hash(), {"slots": 1, "chunk": 1})]
    with Runtime(Config(stages=[stage.settings for stage in stages(chain)]), print) as runtime:

        def finishing_order():
            lengths, finished = [200, *[20] * 30, 90], []
            runtime.submit([Request(tokens(length).numpy(), row) for row, length in enumerate(lengths)])
            while len(finished) < len(lengths):
                finished += runtime.poll(0.1)
            return [request.id for request in finished]

        runtime.start([Request(tokens(3).numpy(), 0)])
        assert finishing_order().index(0) > 20
        runtime.keep_order()
        order = finishing_order()
        assert order.index(0) < 9 and order[-1] == 31  # The first 9 start together, in any order.
