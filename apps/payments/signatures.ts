import { createHmac, hash, timingSafeEqual } from 'node:crypto'

/** How far a signature's timestamp may be from our clock. */
export const TOLERANCE_SECONDS = 300

export function isRecent(timestamp: string): boolean {
  return /^\d+$/.test(timestamp) && Math.abs(Date.now() / 1000 - Number(timestamp)) <= TOLERANCE_SECONDS
}

/** What a partner signs. The idempotency key is not in it. */
export function signedText(
  method: string,
  pathAndQuery: string,
  timestamp: string,
  nonce: string,
  body: Uint8Array,
): Buffer {
  return Buffer.from([method, pathAndQuery, timestamp, nonce, hash('sha256', body)].join('\n'))
}

/** `timestamp.hex`, where hex is the HMAC-SHA256 of `timestamp.body`. */
export function signWebhook(
  secret: string,
  body: string | Uint8Array,
  timestamp = `${Math.floor(Date.now() / 1000)}`,
): string {
  return `${timestamp}.${createHmac('sha256', secret).update(`${timestamp}.`).update(body).digest('hex')}`
}

export function isSignedWebhook(secret: string, body: Uint8Array, signature: string): boolean {
  const [timestamp = ''] = signature.split('.', 1)
  const digest = (text: string): Buffer => hash('sha256', text, 'buffer')
  return isRecent(timestamp) && timingSafeEqual(digest(signature), digest(signWebhook(secret, body, timestamp)))
}
