# Routes a ticket to a queue. The help desk renders this for each new ticket.
temperature: 0
messages:
  - role: system
    content: |
      You route a shop's tickets. The queues are billing, shipping, returns and concierge.
      {% if customer.vip %}This customer is a member of the Gold Club.{% endif %}
      Answer with the queue's name only.
  - role: user  # the help desk adds nothing after this
    content: |
      From: {{ customer.name }}
      Recent orders:
      {% for order in orders -%}
      - {{ order.id }}: {{ order.item }}
      {% endfor %}
      {{ ticket }}
