"""The process in which a caller's schema is compiled first.

llguidance's own limits miss some schemas: a `maxItems` of a billion fills the memory, and a long chain of `$ref`
overflows the stack. Either would end the predictor, or vLLM.
"""

import threading
from concurrent.futures import ThreadPoolExecutor

from slipway.bounded_process import answer_requests

MAX_CPU_S = 1
MAX_MEMORY_BYTES = 256 << 20
_STACK_BYTES = 1 << 20  # Less than the threads that compile it afterwards have.


def main() -> None:
    from llguidance import LLMatcher, LLTokenizer

    tokenizer = LLTokenizer("byte")

    def find_fault(grammar: str) -> str:
        matcher = LLMatcher(tokenizer, grammar, log_level=0)
        matcher.compute_bitmask()  # This finds a schema that only refers to itself.
        return matcher.get_error()

    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        answer_requests(
            lambda grammar: thread.submit(find_fault, grammar).result(), cpu_s=MAX_CPU_S, memory_bytes=MAX_MEMORY_BYTES
        )


if __name__ == "__main__":
    main()
