// One contender with empty steps, in a process of its own: stepped-server.ts KIND URL [FOLDER OF UNAVEZ].
// `/pay/3` has three steps.
import Fastify, { type FastifyInstance } from 'fastify'
import { type Order, pay, TENANT } from './payment.js'

type Pay = { Body: Order; Params: { steps: string } }

const [kind = '', url = '', root = '..'] = process.argv.slice(2)
const emptyStep = async (): Promise<void> => {}

const KINDS: Record<string, (app: FastifyInstance, url: string) => Promise<void>> = {
  async unavez(app, url) {
    const { createGuard, openStore }: typeof import('../dist/index.js') = await import(`${root}/dist/index.js`)
    const { idempotent }: typeof import('../dist/adapters/fastify.js') = await import(
      `${root}/dist/adapters/fastify.js`
    )
    const guard = createGuard({ store: await openStore(url, { create: true }) })
    const route = idempotent<Pay>(guard, { tenant: TENANT, resumable: true }, async (request, reply) => {
      const { step } = guard.operationOf(request)
      for (let number = 0; number < Number(request.params.steps); number++) await step(`step-${number}`, emptyStep)
      reply.code(201)
      return pay(request.body)
    })
    app.post('/pay/:steps', route)
  },

  async dbos(app, url) {
    const { DBOS } = await import('@dbos-inc/dbos-sdk')
    async function checkout(order: Order, steps: number): Promise<object> {
      for (let number = 0; number < steps; number++) await DBOS.runStep(emptyStep, { name: `step-${number}` })
      return pay(order)
    }
    const workflow = DBOS.registerWorkflow(checkout, { name: 'checkout' })
    DBOS.setConfig({
      name: 'bench',
      systemDatabaseUrl: url,
      enableOTLP: false,
      runAdminServer: false,
      logLevel: 'error',
    })
    await DBOS.launch()
    app.post<Pay>('/pay/:steps', async (request, reply) => {
      const key = `${request.headers['idempotency-key']}`
      const body = await DBOS.withNextWorkflowID(key, () => workflow(request.body, Number(request.params.steps)))
      return reply.code(201).send(body)
    })
  },
}

const app = Fastify()
await KINDS[kind]?.(app, url)
console.log(`listening on ${await app.listen({ port: 0, host: '127.0.0.1' })}`)
