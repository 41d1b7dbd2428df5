import { createCipheriv, createDecipheriv, hkdfSync, randomBytes } from 'node:crypto'
import { asBuffer } from '../../model/bytes.js'
import type { KeyRecord } from '../../model/record.js'
import { labelFor, withoutLabel } from './chunks.js'
import { UnreadableRecordError } from './store.js'

/** The first byte of a payload says how it is written. This value is the vault's, and no plain payload starts with it. */
const ENCRYPTED = 1
/** `1 | secret id 4 | salt 16 | tag 16 | ciphertext` */
const AT = { id: 1, salt: 5, tag: 21, text: 37 } as const

type Bound = Pick<KeyRecord, 'tenant' | 'key' | 'operationId' | 'fingerprint'>

/** Which of a record's payloads it is. One that was sealed for a place cannot be opened in another. */
export type Place = 'result' | 'input' | 'answer' | `step ${string}` | `signal ${string}`

/** Encrypts payloads with AES-256-GCM, if it has secrets. */
export class Vault {
  /** Names the secret that encrypts; empty without one. */
  readonly secretId: string
  /** A true private member, so that no log of an object that leads here can print it. */
  readonly #secrets = new Map<string, Buffer>()

  /** The first secret encrypts, and all of them decrypt. */
  constructor(secrets: readonly string[] = []) {
    if (!Array.isArray(secrets)) throw new TypeError('secrets is not a list: write secrets: [secret]')
    for (const [index, text] of secrets.entries()) {
      const spelling = String(text).trim()
      const secret = Buffer.from(spelling, /^[0-9a-f]{64}$/i.test(spelling) ? 'hex' : 'base64')
      if (secret.length !== 32) {
        throw new RangeError(
          `secrets[${index}] is not 32 bytes in base64 or hex: make one with "openssl rand -base64 32"`,
        )
      }
      this.#secrets.set(derive(secret, Buffer.alloc(0), 'id', 4).toString('hex'), secret)
    }
    this.secretId = this.#secrets.keys().next().value ?? ''
  }

  has(secretId: string): boolean {
    return this.#secrets.has(secretId)
  }

  /** Throws unless this vault could read what a service with that secret stores. */
  require(secretId: string): Buffer {
    const secret = this.#secrets.get(secretId)
    if (secret) return secret
    throw new UnreadableRecordError(
      `What this key stores is encrypted with secret ${secretId}, which is not among the secrets given`,
    )
  }

  /** `secretId` is that of the attempt, so that its service can read what an operator stores. */
  seal(record: Bound, place: Place, payload: Uint8Array, secretId = this.secretId): Uint8Array {
    if (!secretId) return payload
    const salt = randomBytes(AT.tag - AT.salt)
    const cipher = createCipheriv('aes-256-gcm', ...keyAndNonce(this.require(secretId), salt)).setAAD(
      bindingOf(record, place),
    )
    const text = [cipher.update(payload), cipher.final()]
    const head = [labelFor(payload), Buffer.of(ENCRYPTED), Buffer.from(secretId, 'hex')]
    return Buffer.concat([...head, salt, cipher.getAuthTag(), ...text])
  }

  open(record: Bound, place: Place, labelled: Uint8Array): Uint8Array {
    const stored = withoutLabel(labelled)
    const secretId = secretIdOf(stored)
    if (!secretId) return stored
    const secret = this.require(secretId)
    try {
      const salt = stored.subarray(AT.salt, AT.tag)
      const decipher = createDecipheriv('aes-256-gcm', ...keyAndNonce(secret, salt), { authTagLength: 16 })
      decipher.setAAD(bindingOf(record, place)).setAuthTag(stored.subarray(AT.tag, AT.text))
      return Buffer.concat([decipher.update(stored.subarray(AT.text)), decipher.final()])
    } catch {
      throw new UnreadableRecordError('What this key stores was altered, or belongs to another key')
    }
  }
}

/** Empty for a payload that is not encrypted. */
export function secretIdOf(labelled: Uint8Array): string {
  const stored = withoutLabel(labelled)
  return stored[0] === ENCRYPTED ? asBuffer(stored).toString('hex', AT.id, AT.salt) : ''
}

/** A key of its own for each payload: one key with random nonces is safe for only 2^32 of them. */
function keyAndNonce(secret: Buffer, salt: Uint8Array): [Buffer, Buffer] {
  const derived = derive(secret, salt, 'response', 44)
  return [derived.subarray(0, 32), derived.subarray(32)]
}

function derive(secret: Buffer, salt: Uint8Array, purpose: string, length: number): Buffer {
  return Buffer.from(hkdfSync('sha256', secret, salt, `unavez ${purpose}`, length))
}

function bindingOf({ tenant, key, operationId, fingerprint }: Bound, place: Place): Buffer {
  // A signal may come before its key has a request or an operation.
  if (place.startsWith('signal ')) return Buffer.from(JSON.stringify([tenant, key, place]))
  const record = [tenant, key, operationId, fingerprint]
  return Buffer.from(JSON.stringify(place === 'result' ? record : [...record, place]))
}
