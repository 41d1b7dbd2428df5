// Another tenant, which makes one small payment after another until it gets a message: bystander.ts PORT.
import { randomUUID } from 'node:crypto'
import { setTimeout as sleep } from 'node:timers/promises'

export interface Payments {
  made: number
  failed: number
  slowestMs: number
}

async function pay(): Promise<boolean> {
  const headers = { authorization: 'bystander', 'idempotency-key': randomUUID() }
  const response = await fetch(`http://127.0.0.1:${process.argv[2]}/pay`, {
    method: 'POST',
    headers,
    body: '{"amount":1}',
  })
  await response.arrayBuffer()
  return response.status === 201
}

const payments: Payments = { made: 0, failed: 0, slowestMs: 0 }
let isOver = false
process.on('message', () => (isOver = true)).on('disconnect', () => process.exit(0))
await pay()
process.send?.('ready')
do {
  const startedAt = performance.now()
  if (!(await pay().catch(() => false))) payments.failed++
  payments.made++
  payments.slowestMs = Math.max(payments.slowestMs, performance.now() - startedAt)
  await sleep(20)
} while (!isOver)
process.send?.(payments)
