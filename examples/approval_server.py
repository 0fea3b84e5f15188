"""An agent behind the HTTP server, and a client that asks you before the agent's tool may run.

Needs the `serve` extra. Run: python examples/approval_server.py [MODEL]
"""

import json
import socket
import sys
import threading
from urllib.request import Request, urlopen

import uvicorn

import declaim

ORDERS = {7: "open", 8: "open"}


def cancel_order(number: int) -> str:
    """Cancel an order."""
    if number not in ORDERS:
        raise ValueError("There is no such order.")
    ORDERS[number] = "cancelled"
    return f"Order {number} is cancelled."


def serve_in_background(agent):
    """Start the server in a thread of the client. A real service only calls `declaim.serve(agent)`."""
    listener = socket.create_server(("127.0.0.1", 0))
    app = declaim.create_app(agent, store=":memory:")  # without `store`, a waiting run survives a restart
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    threading.Thread(target=server.run, args=([listener],), daemon=True).start()
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


def post_json(url, **body):
    with urlopen(Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})) as response:
        return json.load(response)


def main(model="local/HuggingFaceTB/SmolLM2-360M-Instruct"):
    declaim.configure(lm=declaim.LM(model))
    agent = declaim.ReAct("request -> reply", [declaim.Tool(cancel_order, needs_approval=True)], max_iters=3)
    url = serve_in_background(agent)

    answer = post_json(f"{url}/run", request="Cancel order 7.")
    while call := answer.get("approval"):
        print(f"Allow {call['tool']}({json.dumps(call['arguments'])})? [y/N]", flush=True)
        answer = post_json(f"{url}/resume", id=call["id"], approved=sys.stdin.readline().strip().lower() == "y")
    print(f"Reply: {answer['reply']}")
    print(f"Orders: {ORDERS}")


if __name__ == "__main__":
    main(*sys.argv[1:])
