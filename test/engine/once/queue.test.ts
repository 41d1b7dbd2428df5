import { once as eventOf } from 'node:events'
import { createServer } from 'node:http'
import { Queue, UnrecoverableError, Worker } from 'bullmq'
import { expect, onTestFinished, test } from 'vitest'
import { freePort } from '../../../harness/processes.js'
import { has } from '../../../harness/programs.js'
import { startRedis } from '../../../harness/redis.js'
import { createOnce, OnceError, openStore } from '../../../src/index.js'
import { silent } from '../../support/http.js'

const isRefused = (error) => error.cause?.code === 'ECONNREFUSED'

test.skipIf(!has('redis-server')).each([
  ['whole', (send) => send, { classifyError: isRefused }],
  [
    'in a step',
    (send) => (operation) => operation.step('send', send, { classifyError: isRefused }),
    { resumable: true },
  ],
])(
  "a BullMQ job, %s, whose first try meets a refused connection pays once on the queue's own retry",
  async (_name, workOf, options) => {
    const [redis, bankPort] = [await startRedis(), await freePort()]
    const payments = []
    const bank = createServer((req, res) => payments.push(req.url) && res.end('paid'))
    const store = await openStore(redis.url, { create: true })
    const once = createOnce({ store, tenant: 'payouts', logger: silent })
    const connection = { host: '127.0.0.1', port: redis.port }
    const queue = new Queue('payouts', { connection })

    const tries = []
    const send = ({ id }) =>
      fetch(`http://127.0.0.1:${bankPort}/${id}`, { method: 'POST' }).then((response) => response.text())
    async function process(job) {
      try {
        return await once(job.id, job.data, workOf(send), options)
      } catch (error) {
        tries.push(error.cause?.code ?? error.code)
        // The bank comes up after the first try.
        if (!bank.listening) await eventOf(bank.listen(bankPort, '127.0.0.1'), 'listening')
        throw error instanceof OnceError && !error.retryable ? new UnrecoverableError(error.message) : error
      }
    }
    const worker = new Worker('payouts', process, { connection })
    onTestFinished(async () => {
      await Promise.all([worker.close(), queue.close(), once.close()])
      await store.close()
      bank.close().closeAllConnections()
    })

    await queue.add('pay', { amount: 100 }, { jobId: 'order-1', attempts: 3 })
    const [job, value] = await eventOf(worker, 'completed')
    expect({ tries, value, attempts: job.attemptsMade, payments: payments.length }).toEqual({
      tries: ['ECONNREFUSED'],
      value: 'paid',
      attempts: 2,
      payments: 1,
    })
  },
)
