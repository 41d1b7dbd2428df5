import { hash } from 'node:crypto'
import { request } from 'undici'
import type { Settings } from '../settings.js'
import { AUTH_TIMEOUT_MS, type Identify, readAnswer, refusedBy } from './identity.js'

/** Throws if the endpoint neither names the tenant nor refuses. */
export function byForwardAuth(
  endpoint: URL,
  tenantHeader: string,
  { authForwardBody, authResponseHeaders }: Settings,
): Identify {
  return async (visit) => {
    const { method = '' } = visit.req
    const { host: _host, 'content-length': _length, 'x-forwarded-body-sha256': _digest, ...headers } = visit.headers
    delete headers[tenantHeader]
    const body = await visit.body()
    if (body === 'busy') return { refusal: visit.busy }
    const whole = body instanceof Uint8Array
    const answer = await request(endpoint, {
      method: authForwardBody ? 'POST' : 'GET',
      body: authForwardBody && whole ? body : null,
      headers: {
        ...headers,
        // Traefik's names, then those that nginx users set.
        'x-forwarded-method': method,
        'x-forwarded-uri': visit.url,
        'x-original-method': method,
        'x-original-uri': visit.url,
        ...(whole && { 'x-forwarded-body-sha256': hash('sha256', body) }),
      },
      signal: AbortSignal.timeout(AUTH_TIMEOUT_MS),
    }).then(readAnswer)

    if (answer.status >= 500) throw new Error(`it answered ${answer.status}`)
    if (answer.status >= 300) return refusedBy(answer)
    const tenant = answer.headers[tenantHeader]
    if (typeof tenant !== 'string' || !tenant) {
      throw new Error(`its ${answer.status} did not name the tenant in ${tenantHeader}`)
    }
    const copied = Object.entries(answer.headers).filter(([name]) => authResponseHeaders.includes(name))
    return { tenant, forUpstream: Object.fromEntries(copied) }
  }
}
