/**
 * Asks the user's URL about unknown keys. Questions are signed by the Standard Webhooks convention, for which most
 * languages have a verifier.
 */

import { createHmac, randomUUID } from 'node:crypto'
import { request } from 'undici'
import { isJson, sourceAt } from '../fingerprint/json-text.js'
import type { Reconcile } from '../http/guard.js'

/** Asks `url` about each unknown key. Anything but a 200 with a verdict is "can't tell". */
export function reconcilerAt(url: URL, signingKeys: readonly Buffer[]): Reconcile {
  return async ({ tenant, key, operationId, labels, cause, claimedAt, attempt, request: methodAndPath }) => {
    const question = {
      tenant,
      key,
      operationId,
      labels,
      cause,
      route: attempt?.route,
      request: methodAndPath,
      claimedAt: new Date(claimedAt),
    }
    const body = JSON.stringify(question)
    const answer = await request(url, {
      method: 'POST',
      headers: { 'content-type': 'application/json', ...signatureHeaders(signingKeys, body) },
      body,
      signal: AbortSignal.timeout(30_000),
    })
    const text = await answer.body.text()
    if (answer.statusCode !== 200) throw new Error(`the reconcile URL answered ${answer.statusCode}`)
    const { outcome, reason, response } = (isJson(text) && JSON.parse(text)) || {}
    if (outcome === 'not-executed' || outcome === 'unknown') return { outcome, reason }
    if (outcome !== 'executed' || typeof response !== 'object' || !response) {
      throw new Error(
        'the reconcile URL must answer { "outcome": "executed", "response": … }, "not-executed" or "unknown"',
      )
    }
    if (typeof (response.body ?? '') === 'string')
      return { outcome, reason, response: { ...response, body: response.body ?? '' } }
    // The body's own text, so that no number is rounded.
    const headers = { 'content-type': 'application/json', ...response.headers }
    return { outcome, reason, response: { status: response.status, headers, body: sourceAt(text, '/response/body') } }
  }
}

const LEAST_SECRET_BYTES = 24

/** A secret as Standard Webhooks writes it: base64, with or without `whsec_`. Undefined if it is not one. */
export function signingKeyOf(secret: string): Buffer | undefined {
  const base64 = secret.replace(/^whsec_/, '')
  const key = Buffer.from(base64, 'base64')
  return key.length >= LEAST_SECRET_BYTES && key.toString('base64') === base64 ? key : undefined
}

/** There is a signature for each key, so that the receiver can change its secret at any time during a rotation. */
function signatureHeaders(keys: readonly Buffer[], body: string): Record<string, string> {
  if (keys.length === 0) return {}
  // A receiver may drop an id that it has seen, and each question needs a fresh answer.
  const id = `msg_${randomUUID()}`
  const timestamp = `${Math.floor(Date.now() / 1000)}`
  const sign = (key: Buffer): string => createHmac('sha256', key).update(`${id}.${timestamp}.${body}`).digest('base64')
  return {
    'webhook-id': id,
    'webhook-timestamp': timestamp,
    'webhook-signature': keys.map((key) => `v1,${sign(key)}`).join(' '),
  }
}
