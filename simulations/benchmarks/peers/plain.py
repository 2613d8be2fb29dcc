"""FedAvg as a bare PyTorch loop."""

import copy

from . import job

if __name__ == "__main__":
    sites = [job.load_windows(f"train{site}") for site in range(job.SITE_COUNT)]
    validation = [job.load_windows(f"validation{site}") for site in range(job.SITE_COUNT)]
    network, window_count = job.Cnn(), sum(len(labels) for _, labels in sites)
    for _ in range(job.ROUND_COUNT):
        average = dict.fromkeys(network.state_dict(), 0)
        for samples, labels in sites:
            job.train_network(local_network := copy.deepcopy(network), samples, labels)
            for name, values in local_network.state_dict().items():
                average[name] += len(labels) / window_count * values
        network.load_state_dict(average)
        print([job.compute_accuracy(network, *windows) for windows in validation])
    job.write_result(network)
