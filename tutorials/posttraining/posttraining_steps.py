"""The functions that pipeline.yaml names."""


def as_task(row):
    return {
        "url": row["url"],
        "party": row["member"]["party"],
        "state": row["member"]["state"],
        "prompt": f"Summarize this press release in one sentence.\n\n{row['text']}",
    }


def each_answer(row):
    for answer in row.pop("answers"):
        yield {**row, "answer": answer.strip()}


def as_conversation(row):
    messages = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["answer"]}]
    return {
        "url": row["url"],
        "region": row["region"],
        "score": row["verdict"]["score"],
        "messages": messages,
    }
