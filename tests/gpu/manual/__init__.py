"""Graph, StaticGraph and UpdatingGraph."""
