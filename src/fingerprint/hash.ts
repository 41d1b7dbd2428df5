import { hash } from 'node:crypto'

export function sha256(data: string | Uint8Array): string {
  return hash('sha256', data, 'hex')
}

/** 160 bits of SHA-256. It is only ever compared within one tenant's one key. */
export function fingerprintOf(canonical: string): string {
  return sha256(canonical).slice(0, 40)
}
