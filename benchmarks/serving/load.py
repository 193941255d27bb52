"""A load generator for `/get_reward`. It imports little, so that its own process starts quickly."""

import asyncio
import re
import time

CLIENT_COUNT = 256
# The headers that a typical HTTP library sends.
REQUEST_HEAD = (
    b"POST /get_reward HTTP/1.1\r\nHost: 127.0.0.1\r\nAccept: */*\r\nAccept-Encoding: gzip, deflate\r\n"
    b"User-Agent: benchmark\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
)


def send_requests(port, bodies, keep_alive):
    """Send `bodies` from clients that each wait for their response. Return the seconds."""
    remaining_bodies = iter(bodies)

    async def run_client():
        writer = None
        for body in remaining_bodies:
            if not (writer and keep_alive):
                reader, writer = await asyncio.open_connection("127.0.0.1", port)
            writer.write(REQUEST_HEAD % len(body) + body)
            head = await reader.readuntil(b"\r\n\r\n")
            reply = await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
            if not head.startswith(b"HTTP/1.1 200"):
                raise RuntimeError(reply.decode())
            if not keep_alive:
                writer.close()
        if writer:
            writer.close()

    async def run_clients():
        await asyncio.gather(*(run_client() for _ in range(CLIENT_COUNT)))

    start = time.perf_counter()
    asyncio.run(run_clients())
    return time.perf_counter() - start
