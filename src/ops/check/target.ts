/** The endpoint under test, and the requests that are signed and sent to it. */

import { exec } from 'node:child_process'
import { type ClientRequest, request as httpRequest, type IncomingHttpHeaders } from 'node:http'
import { request as httpsRequest } from 'node:https'
import { setTimeout as sleep } from 'node:timers/promises'
import { messageOf } from '../../engine/events.js'
import { Collector } from '../../http/memory/collector.js'
import type { Profile } from '../../http/profiles.js'

/** How one tenant authenticates. */
export interface Credential {
  readonly headers: Readonly<Record<string, string>>
  readonly sign: Signer | undefined
}

export interface Sample extends Credential {
  readonly url: URL
  readonly method: string
  /** Valid JSON. */
  readonly body: string
  readonly profile: Profile
  readonly timeoutMs: number
}

/** How a request differs from the sample. */
interface Variation {
  readonly key: string | undefined
  readonly body?: string
  /** A second tenant's, which is laid over the sample's. */
  readonly credential?: Credential
}

interface Message {
  readonly headers: Readonly<Record<string, string>>
  readonly bytes: Buffer
}

export interface Reply {
  /** 0 if no whole response came. The body then says why. */
  readonly status: number
  readonly headers: IncomingHttpHeaders
  readonly body: string
  readonly ms: number
}

const LARGEST_REPLY = 1024 * 1024

export const succeeded = ({ status }: Reply): boolean => status >= 200 && status < 300

/** The endpoint under test. Each request has a connection of its own, and none is ever sent again. */
export class Target {
  sent = 0

  constructor(readonly sample: Sample) {}

  async send(variation: Variation): Promise<Reply> {
    return (await this.prepare(await this.compose(variation))).release()
  }

  /** All but the last byte of each is sent first, so that they arrive together. */
  async sendTogether(variation: Variation, count: number): Promise<Reply[]> {
    // All are signed before any connects, so that a slow signer leaves no connection waiting.
    const messages: Message[] = []
    while (messages.length < count) messages.push(await this.compose(variation))
    const prepared = await Promise.all(messages.map((message) => this.prepare(message)))
    return Promise.all(prepared.map(({ release }) => release()))
  }

  async sendAndHangUp(variation: Variation, afterMs: number): Promise<void> {
    const { release, request } = await this.prepare(await this.compose(variation))
    void release()
    await sleep(afterMs)
    request.destroy()
  }

  private async compose({ key, body = this.sample.body, credential }: Variation): Promise<Message> {
    const { url, method, profile } = this.sample
    const bytes = Buffer.from(body)
    const sign = credential?.sign ?? this.sample.sign
    const headers: Record<string, string> = {
      'content-type': 'application/json',
      ...this.sample.headers,
      ...credential?.headers,
      ...(await sign?.({ method, url, key, body: bytes })),
      'content-length': `${bytes.length}`,
    }
    delete headers[profile.header.toLowerCase()]
    if (key !== undefined) headers[profile.header] = key
    return { headers, bytes }
  }

  private async prepare({ headers, bytes }: Message): Promise<{ request: ClientRequest; release(): Promise<Reply> }> {
    const { url, method, timeoutMs } = this.sample
    const request = (url.protocol === 'https:' ? httpsRequest : httpRequest)(url, {
      method,
      headers,
      agent: false,
      signal: AbortSignal.timeout(timeoutMs),
    })
    this.sent++
    let startedAt = performance.now()
    const reply = new Promise<Reply>((resolve) => {
      const fail = (error: Error): void =>
        resolve({
          status: 0,
          headers: {},
          body: error.name === 'AbortError' ? 'timed out' : messageOf(error),
          ms: performance.now() - startedAt,
        })
      request.setNoDelay(true)
      request.on('error', fail).on('response', (response) => {
        const body = new Collector()
        response.on('error', fail).on('data', (chunk: Buffer) => {
          body.add(chunk)
          if (body.size > LARGEST_REPLY) request.destroy(new Error('the response is larger than 1 MiB'))
        })
        response.on('end', () =>
          resolve({
            status: response.statusCode ?? 0,
            headers: response.headers,
            body: body.take().toString(),
            ms: performance.now() - startedAt,
          }),
        )
      })
    })
    await Promise.race([reply, new Promise((written) => request.write(bytes.subarray(0, -1), written))])
    return {
      request,
      release() {
        startedAt = performance.now()
        request.end(bytes.subarray(-1))
        return reply
      },
    }
  }
}

/** What a signing command is told about the request that it signs. */
interface Unsigned {
  readonly method: string
  readonly url: URL
  readonly key: string | undefined
  readonly body: Uint8Array
}

/** Gives the headers that sign one request. */
export type Signer = (request: Unsigned) => Promise<Readonly<Record<string, string>>>

/**
 * Runs the user's shell command for one request, and returns the lines that it printed. The request reaches it through
 * its environment and its standard input, so no part of it is ever read by the shell.
 */
export function runSigningCommand(command: string, request: Unsigned, timeoutMs: number): Promise<string[]> {
  const { method, url, key = '', body } = request
  const env = {
    ...process.env,
    REQUEST_METHOD: method,
    REQUEST_URL: url.href,
    REQUEST_PATH: url.pathname + url.search,
    REQUEST_KEY: key,
  }
  return new Promise((resolve, reject) => {
    const child = exec(command, { env, timeout: timeoutMs }, (error, stdout, stderr) => {
      const lines = stdout.split('\n').filter((line) => line.trim() !== '')
      // The command line may hold a secret, so the error, which repeats it, is not passed on.
      const failure = error?.killed ? 'timed out' : error ? `ended with ${error.code ?? error.signal}` : undefined
      if (failure) reject(new Error(`The signing command ${failure}. ${stderr.slice(0, 500)}`.trim()))
      else if (lines.length === 0) reject(new Error("The signing command printed nothing: it must print 'Name: value'"))
      else resolve(lines)
    })
    // A command that signs no body may end without reading it.
    child.stdin?.on('error', () => {}).end(body)
  })
}
