"""gnn.py with a sparse adjacency matrix, normalized once, and TF32."""

import clock
import torch
import torch.nn.functional as F
from torch_geometric.nn import GCNConv
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import to_torch_csr_tensor, to_undirected

device = "cuda" if torch.cuda.is_available() else "cpu"
nodes, edges, epochs = (169343, 1166243, 24) if device == "cuda" else (500, 3000, 12)

torch.manual_seed(0)
x, y = torch.randn(nodes, 128, device=device), torch.randint(40, (nodes,), device=device)
edge_index = to_undirected(torch.randint(nodes, (2, edges), device=device))
edge_index = to_torch_csr_tensor(*gcn_norm(edge_index, num_nodes=nodes), size=nodes)
torch.set_float32_matmul_precision("high")
train_mask = torch.rand(nodes, device=device) < 0.54


class GCN(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = torch.nn.ModuleList(
            GCNConv(a, b, normalize=False) for a, b in [(128, 256), (256, 256), (256, 40)]
        )
        self.norms = torch.nn.ModuleList(torch.nn.BatchNorm1d(256) for _ in range(2))

    def forward(self, x, edge_index):
        for conv, norm in zip(self.convs, self.norms):
            x = F.dropout(norm(conv(x, edge_index)).relu(), 0.5, self.training)
        return self.convs[-1](x, edge_index)


model = GCN().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for epoch in range(epochs):
    model.train()
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x, edge_index)[train_mask], y[train_mask])
    loss.backward()
    optimizer.step()

    model.eval()
    with torch.no_grad():
        accuracy = (model(x, edge_index).argmax(1)[~train_mask] == y[~train_mask]).float().mean().item()
    clock.tick(epochs)
print(f"answer {loss.item():.2f} {accuracy:.2f}")
