import { execFileSync } from 'node:child_process'
import { once } from 'node:events'
import { createServer, type Server, type ServerResponse } from 'node:http'
import { type AddressInfo, connect } from 'node:net'
import { text } from 'node:stream/consumers'
import { type Listening, load, startGateway, startServer } from './http.js'
import { orderFor } from './payment.js'
import type { Verdict } from './rounds.js'

const WAITERS = 10_000

function residentMegabytes({ process }: Listening): number {
  return Math.round((Number(execFileSync('ps', ['-o', 'rss=', '-p', `${process.child.pid}`])) * 1024) / 1e6)
}

export async function gatewayMemory(): Promise<Verdict[]> {
  const gateway = await startGateway((await startServer('unguarded')).port)
  const sizes: number[] = []
  while (sizes.length < 5) {
    await load({ port: gateway.port, path: '/pay', keys: 'new', count: 200_000 })
    sizes.push(residentMegabytes(gateway))
  }
  const level = Math.max(...sizes) <= 1.1 * (sizes[0] ?? 0)
  const waiting = await withWaiters()
  return [
    {
      measure: 'Gateway memory, at each 200,000 of a million keys',
      target: 'level',
      measured: `${sizes.join(', ')} MB`,
      met: level,
    },
    {
      measure: 'Gateway memory, with 10,000 waiters',
      target: '≤ 300 MB',
      measured: `${waiting} MB`,
      met: waiting <= 300,
    },
  ]
}

async function withWaiters(): Promise<number> {
  // The gateway's health check is answered, and the payment is held.
  const upstream: Server = createServer((req, res) =>
    req.method === 'GET' ? res.end() : upstream.emit('payment', res),
  )
  upstream.listen(0, '127.0.0.1')
  await once(upstream, 'listening')
  // One tenant's share of this limit is 10,000.
  const limit = ['--max-waiters', '11112']
  const gateway = await startGateway((upstream.address() as AddressInfo).port, '--profile', 'cord', ...limit)
  const held = once(upstream, 'payment')
  const order = orderFor('waited-for')
  const answers: Promise<string>[] = []
  // The owner, the waiters, and one more, whose refusal shows that all the others are waiting.
  for (let count = 0; count < WAITERS + 2; count++) {
    const socket = connect(gateway.port, '127.0.0.1')
    await once(socket, 'connect')
    socket.write(
      `POST /pay HTTP/1.1\r\nhost: bench\r\nconnection: close\r\nidempotency-key: k\r\ncontent-length: ${order.length}\r\n\r\n${order}`,
    )
    answers.push(text(socket))
  }
  await Promise.race(answers)
  const size = residentMegabytes(gateway)
  ;((await held)[0] as ServerResponse).writeHead(201).end()
  const answered = (await Promise.all(answers)).filter((answer) => answer.startsWith('HTTP/1.1 201')).length
  if (answered !== WAITERS + 1) throw new Error(`${answered} of ${WAITERS + 1} got the response`)
  upstream.close()
  return size
}
