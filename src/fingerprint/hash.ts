import { hash } from 'node:crypto'

/** Stored beside each hash. Any change to what counts as the same request needs a new number. */
export const FINGERPRINT_METHOD = 1

export function sha256(data: string | Uint8Array): string {
  return hash('sha256', data, 'hex')
}

/** 160 bits of SHA-256. It is only ever compared within one tenant's one key. */
export function fingerprintOf(canonical: string): string {
  return sha256(canonical).slice(0, 40)
}
