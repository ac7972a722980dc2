"""What every backend uses to replay a graph: inputs, results, backups and trials. It knows arrays by address."""
