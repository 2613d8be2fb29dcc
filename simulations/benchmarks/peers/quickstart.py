"""A Flower app in the style of Flower's PyTorch quickstart: stock FedAvg, and its own round loop."""

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from . import job

client, server = ClientApp(), ServerApp()


def load_network(message: Message) -> job.Cnn:
    """Returns a network with the message's weights."""
    network = job.Cnn()
    network.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    return network


@client.train()
def train(message: Message, context: Context) -> Message:
    """Replies with the weights after training on the node's partition."""
    network = load_network(message)
    samples, labels = job.load_windows(f"train{context.node_config['partition-id']!s}")
    job.train_network(network, samples, labels)
    metrics = MetricRecord({"num-examples": len(labels)})
    return Message(
        RecordDict({"arrays": ArrayRecord(network.state_dict()), "metrics": metrics}), reply_to=message
    )


@client.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    """Replies with the validation accuracy on the node's partition."""
    samples, labels = job.load_windows(f"validation{context.node_config['partition-id']!s}")
    accuracy = job.compute_accuracy(load_network(message), samples, labels)
    metrics = MetricRecord({"accuracy": accuracy, "num-examples": len(labels)})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    """Runs FedAvg, and writes the result."""
    network = job.Cnn()
    strategy = FedAvg(min_available_nodes=job.SITE_COUNT, min_train_nodes=job.SITE_COUNT)
    result = strategy.start(grid, ArrayRecord(network.state_dict()), num_rounds=job.ROUND_COUNT)
    network.load_state_dict(result.arrays.to_torch_state_dict())
    job.write_result(network)
