// A key for each tRPC mutation. First run: npx unavez store init --store sqlite:keys.db
import { initTRPC, TRPCError } from '@trpc/server'
import { fetchRequestHandler } from '@trpc/server/adapters/fetch'
import { createOnce, OnceError, openStore } from 'unavez'
import { z } from 'zod'

const once = createOnce({ store: await openStore('sqlite:keys.db'), name: 'mutations' })
const merchants = new Map([['Bearer demo', 'merchant-1']])
let payments = 0
async function payOut(amount, id) {
  payments++
  if (amount > 500) throw new Error('The provider timed out')
  return id
}

const t = initTRPC.create()
const router = t.router({
  pay: t.procedure.input(z.object({ key: z.string(), amount: z.int() })).mutation(async ({ input, ctx, path }) => {
    const { key, amount } = input
    if (!ctx.tenant) throw new TRPCError({ code: 'UNAUTHORIZED' })
    try {
      return await once(key, { path, amount }, ({ id }) => payOut(amount, id), { tenant: ctx.tenant })
    } catch (error) {
      throw error instanceof OnceError ? new TRPCError({ code: 'CONFLICT', message: error.code }) : error
    }
  }),
})
const createContext = ({ req }) => ({ tenant: merchants.get(req.headers.get('authorization')) })

async function sendBatch(...inputs) {
  const headers = { Authorization: 'Bearer demo', 'Content-Type': 'application/json' }
  const url = `http://localhost/trpc/${inputs.map(() => 'pay')}?batch=1`
  const req = new Request(url, { method: 'POST', headers, body: JSON.stringify({ ...inputs }) })
  return (await fetchRequestHandler({ endpoint: '/trpc', req, router, createContext })).json()
}
const [a, b] = await sendBatch({ key: 'a', amount: 100 }, { key: 'b', amount: 900 })
const [bAgain, aAgain] = await sendBatch({ key: 'b', amount: 900 }, { key: 'a', amount: 100 })
console.log(b.error.data.code, bAgain.error.message) // INTERNAL_SERVER_ERROR IDEMPOTENCY_CONFLICT
console.log(aAgain.result.data === a.result.data, payments) // true 2
