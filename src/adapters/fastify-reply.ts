import type { FastifyReply } from 'fastify'
import type { StoredResponse } from '../http/response.js'

/** Through Fastify rather than past it, so that outer hooks add their fresh headers. */
export function sendReply(reply: FastifyReply, { status, headers, body }: StoredResponse): FastifyReply {
  return reply
    .code(status)
    .headers(headers)
    .send(body.length > 0 ? body : undefined)
}
