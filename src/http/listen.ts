import { once } from 'node:events'
import type { AddressInfo, Server } from 'node:net'
import { messageOf } from '../engine/events.js'

/** Returns the server's URL. */
export async function listen(server: Server, port: number, host: string): Promise<string> {
  await once(server.listen({ port, host, backlog: 4096 }), 'listening').catch((error) => {
    const cause = error.code === 'EADDRINUSE' ? 'the port is in use, so choose another' : messageOf(error)
    throw new Error(`Cannot listen on ${host} port ${port}: ${cause}`)
  })
  return `http://${host.includes(':') ? `[${host}]` : host}:${(server.address() as AddressInfo).port}`
}

export function isLoopback(host: string): boolean {
  return /^(localhost|127(\.\d{1,3}){3}|::1|\[::1\])$/.test(host)
}
