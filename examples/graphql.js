// A key for each GraphQL mutation. First run: npx unavez store init --store sqlite:keys.db
import { createServer } from 'node:http'
import { buildSchema, GraphQLError } from 'graphql'
import { createHandler } from 'graphql-http/lib/use/http'
import { createOnce, OnceError, openStore } from 'unavez'

const once = createOnce({ store: await openStore('sqlite:keys.db'), name: 'mutations' })
const merchants = new Map([['Bearer demo', 'merchant-1']])
let payments = 0
async function payOut(amount, id) {
  payments++
  if (amount > 500) throw new Error('The provider timed out')
  return id
}

const schema = buildSchema('type Query { ok: Boolean } type Mutation { pay(key: ID!, amount: Int!): ID }')
const rootValue = {
  async pay({ key, amount }, { tenant }) {
    if (!tenant) throw new GraphQLError('Sign in first')
    try {
      return await once(key, { mutation: 'pay', amount }, ({ id }) => payOut(amount, id), { tenant })
    } catch (error) {
      // Unless it is an OnceError, the provider may have paid, and the key is now held.
      const code = error instanceof OnceError ? error.code : 'OUTCOME_UNKNOWN'
      throw new GraphQLError('The payout has no result yet', { extensions: { code } })
    }
  },
}
const context = ({ headers }) => ({ tenant: merchants.get(headers.authorization) })
const server = createServer(createHandler({ schema, rootValue, context })).listen(0, '127.0.0.1')
await new Promise((listening) => server.on('listening', listening))

async function send(query) {
  const headers = { Authorization: 'Bearer demo', 'Content-Type': 'application/json' }
  const url = `http://127.0.0.1:${server.address().port}`
  return (await fetch(url, { method: 'POST', headers, body: JSON.stringify({ query }) })).json()
}
const first = await send('mutation { a: pay(key: "a", amount: 100) b: pay(key: "b", amount: 900) }')
const retry = await send('mutation { b: pay(key: "b", amount: 900) a: pay(key: "a", amount: 100) }')
console.log(first.errors[0].extensions.code, retry.errors[0].extensions.code) // OUTCOME_UNKNOWN IDEMPOTENCY_CONFLICT
console.log(retry.data.a === first.data.a, payments) // true 2
server.close()
