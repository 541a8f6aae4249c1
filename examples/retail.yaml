# Will a customer buy in the next 30 days? From the invoice lines of UCI Online Retail:
#   relflow nest examples/retail.yaml --table lines=FILE --out retail
tables:
  lines:
    file: flat.parquet
    time: InvoiceDate
    derive:
      cancelled: starts_with(InvoiceNo, 'C')

cutoffs: {from: 2011-03-01, to: 2011-11-01, every: 1 month}

records:
  group: CustomerID
  fields: {customer_id: CustomerID, country: Country}
  lists:
    invoices:
      group: InvoiceNo
      fields:
        - days_ago: round(days_ago, 2)
        - cancelled
      lists:
        lines:
          fields: {sku: StockCode, quantity: Quantity, price: UnitPrice}

targets:
  buys_again:
    window: 30 days
    where: not cancelled
    value: count(*) > 0
  spend:
    window: 30 days
    where: not cancelled
    value: round(sum(Quantity * UnitPrice), 2)

splits: {validate: 2011-09-01, test: 2011-10-01}
