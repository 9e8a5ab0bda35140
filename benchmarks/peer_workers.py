"""What users run today: River glued to a consumer. Neither saves its model nor uses transactions."""

import sys

import orjson
from confluent_kafka import Consumer, Producer

from benchmarks import river_peers


def answering(name="tree", words=""):
    """A function that gives the same message as tideturn publishes."""
    model = river_peers.create(name, bool(words))
    classifying = hasattr(getattr(model, "_last_step", model), "predict_proba_one")

    def predict_and_learn(row, partition, offset):
        label = row.pop("label")
        if classifying:
            chances = model.predict_proba_one(row)
            prediction = max(chances, key=chances.get, default=None)
            answer = {
                "id": None,
                "partition": partition,
                "offset": offset,
                "prediction": prediction,
                "probabilities": chances,
            }
        else:
            answer = {"id": None, "partition": partition, "offset": offset, "prediction": model.predict_one(row)}
        model.learn_one(row, label)
        return answer

    return predict_and_learn


def loop(broker, source, sink, *model):
    predict_and_learn = answering(*model)
    consumer = Consumer({"bootstrap.servers": broker, "group.id": sink, "auto.offset.reset": "earliest"})
    producer = Producer({"bootstrap.servers": broker, "linger.ms": 20, "queue.buffering.max.messages": 1_000_000})
    consumer.subscribe([source], on_assign=lambda *_: print("assigned", flush=True))
    options = orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY
    while True:
        for message in consumer.consume(2000, 0.1):
            answer = predict_and_learn(orjson.loads(message.value()), message.partition(), message.offset())
            producer.produce(sink, orjson.dumps(answer, option=options), message.key())
        producer.poll(0)


def quix(broker, source, sink):
    from quixstreams import Application, message_context

    predict_and_learn = answering()

    def answer(row):
        context = message_context()
        return predict_and_learn(row, context.partition, context.offset)

    app = Application(broker, consumer_group=sink, auto_offset_reset="earliest", loglevel="ERROR")
    app.dataframe(app.topic(source)).apply(answer).to_topic(app.topic(sink))
    app.run()


if __name__ == "__main__":
    {"loop": loop, "quix": quix}[sys.argv[1]](*sys.argv[2:])
