"""The baseline server: FastAPI and transformers, without batching across requests.

Usage: python -m benchmarks.serving.plain_server MODEL_DIRECTORY PORT DTYPE
"""

import sys

import torch
import uvicorn
from fastapi import FastAPI, Request
from transformers import AutoModelForSequenceClassification, AutoTokenizer


def create_app(model_directory, dtype):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    # cuDNN's attention builds a plan for each input shape.
    torch.backends.cuda.enable_cudnn_sdp(False)
    tokenizer = AutoTokenizer.from_pretrained(model_directory)
    model = AutoModelForSequenceClassification.from_pretrained(model_directory, dtype=dtype).to(device).eval()
    app = FastAPI()

    @app.get("/health")
    async def get_health():
        return {}

    @app.post("/get_reward")
    async def get_reward(request: Request):
        texts = (await request.json())["query"]
        inputs = tokenizer(texts, add_special_tokens=False, padding=True, return_tensors="pt").to(device)
        with torch.inference_mode():
            return {"rewards": model(**inputs, use_cache=False).logits[:, 0].tolist()}

    return app


def main():
    model_directory, port, dtype = sys.argv[1:]
    uvicorn.run(create_app(model_directory, dtype), host="127.0.0.1", port=int(port), log_level="error")


if __name__ == "__main__":
    main()
