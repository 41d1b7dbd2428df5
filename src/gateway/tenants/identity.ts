import type { IncomingMessage } from 'node:http'
import type { Dispatcher } from 'undici'
import { REFUSALS, type Refusal } from '../../http/answer/refusals.js'
import { Collector } from '../../http/memory/collector.js'
import { namedByConnection, type StoredResponse } from '../../http/response.js'
import type { BodyReading } from '../../http/route.js'
import { endToEnd, type HeaderMap } from '../headers.js'

export interface Refused {
  readonly refusal: Refusal
  /** The refusal in the words of whoever made it. */
  readonly relayed?: StoredResponse
}

type Identity = { readonly tenant: string; readonly forUpstream?: HeaderMap } | Refused

/** A request whose sender is to be named. */
export interface Visit {
  readonly req: IncomingMessage
  readonly url: string
  /** As the upstream would get them. */
  readonly headers: HeaderMap
  body(): Promise<BodyReading>
  /** The refusal of a body that gets no room. */
  readonly busy: Refusal
}

export type Identify = (visit: Visit) => Identity | Promise<Identity>

export const AUTH_TIMEOUT_MS = 4000
const LARGEST_ANSWER = 1024 * 1024

export function unauthorized(message: string, headers = {}): Refused {
  return { refusal: { ...REFUSALS.noTenant, message, headers } }
}

/** Undefined if the header was sent twice, or is meant for one hop: the upstream might read another value. */
export function singleHeader({ req }: Visit, name: string): string | undefined {
  if (namedByConnection(req.headers.connection).includes(name)) return undefined
  const value = req.headers[name]?.toString()
  return value?.includes(',') && req.headersDistinct[name]?.length !== 1 ? undefined : value
}

/** The whole answer of an endpoint that names tenants. */
export async function readAnswer({ statusCode, headers, body }: Dispatcher.ResponseData): Promise<StoredResponse> {
  const collector = new Collector()
  for await (const chunk of body) {
    collector.add(chunk)
    if (collector.size > LARGEST_ANSWER) throw new Error('its answer is larger than 1 MiB')
  }
  return { status: statusCode, headers: endToEnd(headers), body: collector.take() }
}

/** That endpoint's refusal, to be passed on to the caller. */
export function refusedBy(answer: StoredResponse): Refused {
  const advice = Object.entries(answer.headers).filter(([name]) =>
    ['www-authenticate', 'retry-after', 'location'].includes(name),
  )
  const refusal = {
    status: answer.status,
    code: 'AUTH_REFUSED',
    message: 'The request was not authorised.',
    headers: Object.fromEntries(advice),
  }
  return { refusal, relayed: answer }
}
