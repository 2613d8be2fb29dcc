"""The methods that RelationKD and gossip are compared with, and the controls."""
